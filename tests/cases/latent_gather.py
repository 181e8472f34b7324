"""Cases of the gather from a latent cache."""

import numpy as np

from gemel.interop.formats import FP8
from gemel.interop.records import RECORDS
from gemel.interop.reference import records

from .cache import E4M3
from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import same_bits
from .data import BF16, F16, F32, INT32_MAX, poison
from .latent_cache import E5M2, number, varied


def filled(rng, pages, page_size, width, form, slots):
    """A cache that is poison but for `slots`."""
    values = varied(rng, (len(slots), width), F32)
    if form in RECORDS:
        return records.write(poison((pages, page_size, RECORDS[form].size), "uint8"), slots, values, RECORDS[form])
    cache = poison((pages, page_size, width), form)
    cache[np.divmod(slots, page_size)] = (np.abs(values) if form == "uint8" else values).astype(form)
    return cache


def gather(lengths, form, *, width=48, page_size=4, offsets=False, spare=2, scaled=False, host=False, **options):
    """`spare` rows belong to no sequence. If it is None, `starts` lacks its last entry."""
    width = RECORDS[form].width if form in RECORDS else width
    firsts = np.array([(3 * i + 1) % 7 * offsets for i in range(len(lengths))], np.int32)
    max_pages = -(-(max(lengths) + 7) // page_size)
    pages = len(lengths) * max_pages

    def build(seed):
        rng = np.random.default_rng(seed)
        table = rng.permutation(pages).reshape(-1, max_pages).astype(np.int32)
        positions = np.arange(max_pages * page_size)
        used = (positions >= firsts[:, None]) & (positions < (firsts + lengths)[:, None])
        slots = (table.repeat(page_size, 1) * page_size + positions % page_size)[used]
        table[~used.reshape(-1, max_pages, page_size).any(2)] = INT32_MAX
        arguments = {
            "block_table": table,
            "starts": np.cumsum([0, *lengths[: -1 if spare is None else None]], dtype=np.int32),
            "first_positions": firsts if offsets else None,
            "rows": sum(lengths) + (spare or 0),
            "record": form if form in RECORDS else None,
            "scale": number(rng) if scaled else None,
            **options,
        }
        if host:
            # Rows are resident, on the host, both or neither.
            resident, spilled = (rng.permutation(pages * page_size).astype(np.int32) for _ in range(2))
            resident[slots[0::2]], spilled[slots[0::3]] = -1, -1
            host_cache = filled(rng, pages * page_size, 1, width, form, spilled[slots][spilled[slots] >= 0])[:, 0]
            arguments |= {"host_cache": host_cache, "host_rows": spilled, "resident_slots": resident}
            slots = resident[slots][resident[slots] >= 0]
        return {"cache": filled(rng, pages, page_size, width, form, slots), **arguments}

    sizes = lengths if len(lengths) < 6 else (len(lengths), "sequences")
    name = label(sizes, form, width, offsets=offsets, open=spare is None, scaled=scaled, host=host, **options)
    return Case("gather_latent_cache", name, build, (same_bits,))


def astray(arguments):
    """Pages outside the cache, and positions outside the table."""
    arguments["block_table"][0, :2] = -1, len(arguments["cache"])
    arguments["first_positions"][:] = 0, -2, arguments["block_table"].shape[1] * 4 - 1


RAGGED = (5, 0, 7, 1)
MANY = tuple(int(length) for length in np.random.default_rng(0).integers(0, 30, 300))

CASES = [
    gather(RAGGED, BF16, offsets=True),
    with_out(gather(RAGGED, F32, width=21, page_size=3)),
    gather((9,), F16, width=64, page_size=1, spare=None, out_dtype=F32),
    gather((1, 0) * 35, BF16, width=8),
    gather(RAGGED, BF16, spare=-4),
    with_out(edited("astray", gather((9, 4, 3), BF16, offsets=True), astray)),
    thorough(gather(RAGGED, FP8, scaled=True, offsets=True, out_dtype=F16)),
    gather(RAGGED, E5M2, host=True),
    gather(RAGGED, FP8, out_dtype=FP8),
    with_out(gather((3, 2), "uint8", width=656, out_dtype="uint8")),
    gather((3, 2), "int16", out_dtype="int16"),
    thorough(with_out(gather((5, 2), "fp8_g128", offsets=True, spare=None, host=True))),
    thorough(gather((3, 2), "fp8_g64", offsets=True)),
    gather((3, 2), "fp4_g16"),
    gather((3, 2), "fp8_g128_unrounded", out_dtype=F32),
    gather((3, 2), "fp8_g128_float16"),
    gather((3, 2), "fp8_g32", out_dtype=F16),
    on_gpu(gather(MANY, BF16, width=576, page_size=64, offsets=True)),
    on_gpu(gather((3000,), FP8, width=576, page_size=64, scaled=True)),
    *(on_gpu(gather((2000, 1, 900), record, page_size=64, offsets=True)) for record in RECORDS),
]

HUGE = [Huge("far_pages", gather(RAGGED, "fp8_g128"), filler={"cache": 2**20}, shift={"block_table": 2**20})]

SWEEPS = [Sweep(lambda size: gather((2,) * size, BF16, width=16), kernels=2)]

PLAIN, RECORD = gather((3, 2), F32, width=8), gather((3, 2), "fp8_g64")
IDS = zeros(4, dtype="int32")
BAD_CALLS = [
    BadCall(PLAIN, {"starts": IDS}, ValueError, "starts must have 3 or 2 entries"),
    BadCall(PLAIN, {"first_positions": IDS}, ValueError, "first_positions must have shape [2]"),
    BadCall(PLAIN, {"rows": None}, ValueError, "rows must be given"),
    BadCall(PLAIN, {"out_dtype": FP8}, ValueError, "out_dtype must be one of float32"),
    BadCall(PLAIN, {"out": zeros(7, 9)}, ValueError, "out must have shape [rows, 8]"),
    BadCall(PLAIN, {"host_rows": IDS}, TypeError, "host_cache must be an array"),
    BadCall(RECORD, {"record": None}, ValueError, "out_dtype must be one of uint8"),
    BadCall(
        RECORD,
        {"host_cache": zeros(4, 584, dtype="uint8"), "host_rows": IDS, "resident_slots": IDS},
        ValueError,
        "host_cache needs a record that lies in one piece",
    ),
]


def draw_gather_latent_cache(draw):
    form = draw.one_of(BF16, F16, F32, E4M3, E5M2, *RECORDS)
    options = {"width": draw.size(130), "page_size": draw.size(9), "spare": draw.maybe(draw.padding())}
    options |= draw.flags("offsets") | draw.some(out_dtype=draw.dtype())
    options |= draw.flags("scaled") if form in (E4M3, E5M2) else {}
    # This record's scales lie apart from its rows.
    options |= draw.flags("host") if form != "fp8_g64" else {}
    return draw.out(gather(tuple(draw.lengths(20)), form, **options))
