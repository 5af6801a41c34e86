"""The build backend with which pip installs this folder. It needs nothing to be downloaded."""

import base64
import hashlib
import json
import zipfile
from pathlib import Path


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    folder = Path(__file__).parent
    about = json.loads((folder / "model.json").read_text(encoding="utf-8"))
    name, version = about["name"], about["version"]
    machine, system = about["target"].split("-")
    tag = "py3-none-win_amd64" if system == "windows" else f"py3-none-linux_{machine}"
    distribution = "_".join(part for part in name.lower().split("_") if part)
    info = f"{distribution}-{version}.dist-info"

    files = {f"{name}/{own}": (folder / own).read_bytes() for own in about["installed"]}
    metadata = "Metadata-Version: 2.1", f"Name: {distribution}", f"Version: {version}"
    files[f"{info}/METADATA"] = "\n".join([*metadata, "Requires-Python: >=3.10", ""]).encode()
    wheel = "Wheel-Version: 1.0", "Generator: earlyvote", "Root-Is-Purelib: false", f"Tag: {tag}"
    files[f"{info}/WHEEL"] = "\n".join([*wheel, ""]).encode()
    record = []
    for path, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        record.append(f"{path},sha256={digest},{len(content)}")
    files[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,", ""]).encode()

    file_name = f"{distribution}-{version}-{tag}.whl"
    with zipfile.ZipFile(Path(wheel_directory, file_name), "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return file_name
