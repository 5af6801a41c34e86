"""The object file that is a model's own: its image, and the C functions that the header declares.

It is written as LLVM's textual IR. Nothing of the user's enters that text, except as escaped bytes
of the image, and as the library's name, which is an identifier. Addresses are passed as 64-bit
integers, which C does not tell from pointers, and which every supported LLVM spells alike.
"""

from collections.abc import Mapping, Sequence

from earlyvote.compiler.export.image import Address, routine_for
from earlyvote.compiler.export.routines import Routine
from earlyvote.compiler.export.targets import Processor
from earlyvote.runtime.library.entry import answer, open_context
from earlyvote.runtime.library.records import ARROW, MATRIX, VALUES

OPEN_CONTEXT = routine_for(open_context, *[0] * 3)
ANSWER = routine_for(answer, *[0] * 7)
Fact = int | Address | Sequence[int] | Sequence[Address]
"""What one of the describing functions returns. For a list, the function takes an index."""

_FORMS = {"from_matrix": MATRIX, "from_values": VALUES, "from_arrow": ARROW}
_ASK = 'call {{i32, i32, i32, i32}} asm sideeffect "cpuid", "{}"(i32 {}, i32 0)'
_CPUID_REGISTERS = "={ax},={bx},={cx},={dx},{ax},{cx}"


def version_for(routine: Routine, processor: Processor, others: Sequence[Processor]) -> Processor:
    """Return the processor whose code of a routine runs on ``processor``."""
    return processor if routine.is_vectorised else others[-1]


def exported_symbols(name: str, facts: Mapping[str, Fact]) -> list[str]:
    return [f"{name}_{own}" for own in (*facts, *_FORMS, "open", "close", "message", "processor")]


def write_interface(
    name: str,
    image: bytes,
    functions: Sequence[Routine | str],
    facts: Mapping[str, Fact],
    processors: Sequence[Processor],
) -> str:
    """Return the module. Private names have a dot, so that they cannot clash with a C symbol."""
    tables = [
        [f if isinstance(f, str) else f.symbol(version_for(f, p, processors)) for f in functions]
        for p in processors
    ]
    opening, answering = (routine.symbol(processors[-1]) for routine in (OPEN_CONTEXT, ANSWER))
    listed = [symbol for table in tables for symbol in table]
    image_type = f"[{len(image)} x i8]"
    image_address = f"ptrtoint ({image_type}* @the.image to i64)"
    addresses = [f"ptrtoint (i64 (i64*, i64)* @{symbol} to i64)" for symbol in listed]
    parts = [
        f'@the.image = private constant {image_type} c"\\{image.hex(chr(92))}", align 64',
        _table("the.functions", addresses),
        *(f"declare i64 @{own}(i64*, i64)" for own in dict.fromkeys([*listed, opening, answering])),
        _choose_processor(processors),
        _name_processor(name, processors),
        _contexts(name, opening, image_address, len(functions), len(listed)),
        *(_request(f"{name}_{own}", form, answering) for own, form in _FORMS.items()),
        *(_describe(f"{name}_{own}", fact, image_address) for own, fact in facts.items()),
    ]
    return "\n".join(parts)


def _table(name: str, items: Sequence[object]) -> str:
    listed = ", ".join(f"i64 {item}" for item in items)
    return f"@{name} = private constant [{len(items)} x i64] [{listed}]"


def _call_routine(symbol: str, words: Sequence[object]) -> str:
    """Return the lines that call a routine, and leave its result in ``%result``."""
    lines = [f"%words = alloca i64, i32 {len(words)}"]
    for index, word in enumerate(words):
        lines.append(f"%word{index} = getelementptr i64, i64* %words, i64 {index}")
        lines.append(f"store i64 {word}, i64* %word{index}")
    return "\n".join([*lines, f"%result = call i64 @{symbol}(i64* %words, i64 -1)"])


def _choose_processor(processors: Sequence[Processor]) -> str:
    """Define the function that returns the index of the first processor that this machine is."""
    last = len(processors) - 1
    if last == 0:
        return "define private i64 @the.processor() { ret i64 0 }"
    choices = [f"%choice{last} = add i64 {last}, 0"]
    for index in reversed(range(last)):
        found = "0"
        for register, bits in zip(
            ("c1", "b7", "c7", "xcr"), processors[index].cpuid_bits, strict=True
        ):
            own = f"{register}.{index}"
            choices.append(f"%{own}.off = xor i32 %{register}, -1")
            choices.append(f"%{own}.lacks = and i32 %{own}.off, {bits}")
            choices.append(f"%{own} = or i32 %{own}.lacks, {found}")
            found = f"%{own}"
        choices.append(f"%fits{index} = icmp eq i32 {found}, 0")
        choices.append(
            f"%choice{index} = select i1 %fits{index}, i64 {index}, i64 %choice{index + 1}"
        )
    # Leaf 7 and XGETBV exist only if leaves 0 and 1 say so.
    return f"""
define private i64 @the.processor() {{
  %leaf0 = {_ASK.format(_CPUID_REGISTERS, 0)}
  %leaf1 = {_ASK.format(_CPUID_REGISTERS, 1)}
  %last_leaf = extractvalue {{i32, i32, i32, i32}} %leaf0, 0
  %c1 = extractvalue {{i32, i32, i32, i32}} %leaf1, 2
  %osxsave = and i32 %c1, {1 << 27}
  %has_xgetbv = icmp ne i32 %osxsave, 0
  %has_leaf7 = icmp uge i32 %last_leaf, 7
  %is_recent = and i1 %has_xgetbv, %has_leaf7
  br i1 %is_recent, label %recent, label %old
old:
  ret i64 {last}
recent:
  %leaf7 = {_ASK.format(_CPUID_REGISTERS, 7)}
  %b7 = extractvalue {{i32, i32, i32, i32}} %leaf7, 1
  %c7 = extractvalue {{i32, i32, i32, i32}} %leaf7, 2
  %state = call {{i32, i32}} asm sideeffect "xgetbv", "={{ax}},={{dx}},{{cx}}"(i32 0)
  %xcr = extractvalue {{i32, i32}} %state, 0
  {chr(10).join(choices)}
  ret i64 %choice0
}}"""


def _name_processor(name: str, processors: Sequence[Processor]) -> str:
    names = "".join(p.name + "\\00" * (8 - len(p.name)) for p in processors)
    return f"""
@the.names = private constant [{8 * len(processors)} x i8] c"{names}"
define i64 @{name}_processor() {{
  %index = call i64 @the.processor()
  %offset = mul i64 %index, 8
  %name = add i64 ptrtoint ([{8 * len(processors)} x i8]* @the.names to i64), %offset
  ret i64 %name
}}"""


def _contexts(name: str, opening: str, image: str, n_functions: int, n_listed: int) -> str:
    """Define the functions that open and close a context, and the one that reads its message."""
    return f"""
declare i64 @calloc(i64, i64)
declare void @free(i64)
@the.nothing = private constant i8 0
define i64 @{name}_open() {{
  %header = inttoptr i64 {image} to i64*
  %context_bytes = load i64, i64* %header
  %size = add i64 %context_bytes, 64
  %allocation = call i64 @calloc(i64 %size, i64 1)
  %has_failed = icmp eq i64 %allocation, 0
  br i1 %has_failed, label %failed, label %allocated
failed:
  ret i64 0
allocated:
  %index = call i64 @the.processor()
  %offset = mul i64 %index, {8 * n_functions}
  %functions = add i64 ptrtoint ([{n_listed} x i64]* @the.functions to i64), %offset
  {_call_routine(opening, ["%allocation", image, "%functions"])}
  ret i64 %result
}}
define void @{name}_close(i64* %context) {{
  %is_null = icmp eq i64* %context, null
  br i1 %is_null, label %done, label %open
open:
  %allocation = load i64, i64* %context
  call void @free(i64 %allocation)
  br label %done
done:
  ret void
}}
define i64 @{name}_message(i64* %context) {{
  %is_null = icmp eq i64* %context, null
  br i1 %is_null, label %none, label %open
none:
  ret i64 ptrtoint (i8* @the.nothing to i64)
open:
  %field = getelementptr i64, i64* %context, i64 1
  %message = load i64, i64* %field
  ret i64 %message
}}"""


def _request(symbol: str, form: int, answering: str) -> str:
    given = ("width", "rows", "n_rows") if form == ARROW else ("rows", "n_rows", "width")
    parameters = ", ".join(f"i64 %{own}" for own in given)
    words = [form, "%context", "%wide_output", "%rows", "%n_rows", "%width", "%out"]
    return f"""
define i32 @{symbol}(i64 %context, i32 %output, {parameters}, i64 %out) {{
  %wide_output = sext i32 %output to i64
  {_call_routine(answering, words)}
  %status = trunc i64 %result to i32
  ret i32 %status
}}"""


def _describe(symbol: str, fact: Fact, base: str) -> str:
    """Define a function that returns a fact. For an index outside a list, it returns 0."""
    if isinstance(fact, int | Address):
        first, second = (base, fact.offset) if isinstance(fact, Address) else (0, fact)
        return f"define i64 @{symbol}() {{\n%fact = add i64 {first}, {second}\nret i64 %fact\n}}"
    items = [item.offset if isinstance(item, Address) else item for item in fact]
    kind = f"[{len(items)} x i64]"
    return f"""
{_table(f"{symbol}.list", items)}
define i64 @{symbol}(i64 %index) {{
  %is_inside = icmp ult i64 %index, {len(items)}
  br i1 %is_inside, label %inside, label %outside
outside:
  ret i64 0
inside:
  %place = getelementptr {kind}, {kind}* @{symbol}.list, i64 0, i64 %index
  %item = load i64, i64* %place
  %fact = add i64 %item, {base if fact and isinstance(fact[0], Address) else 0}
  ret i64 %fact
}}"""
