"""The error for a model that cannot be exported."""


class ExportError(ValueError):
    """A library could not be made, or would not give the predictor's answers."""


def refusal(what: str, way_out: str = "Use save and load, which need Python.") -> ExportError:
    return ExportError(f"This predictor cannot be exported, because of {what}. {way_out}")
