"""Random loops whose speed depends on layouts: running totals, chosen rows, transposes and packed weights."""

from fuzz import tensors, tiles
from fuzz.expressions import element
from fuzz.writer import Tile, listed


def _fragment(w, shape, dtype, wide):
    tile = w.allocate(shape, dtype, "fragment", wide, sliced=0)[1]
    w.write(f"T.fill({tile}, {w.pick((0, 0, 0, 1))})")
    return tile


def running_total(w, stepping):
    """Reductions that only accumulate, into a total that a serial loop may choose."""
    shape, dtype, kind = w.shape(2), w.pick(("float32", "int32")), w.pick(("sum", "sum", "max", "min", "absmax"))
    dim, count, choice = w.between(0, 1), w.pick((1, 1, 3)), w.name("choice")
    size, way = shape[1 - dim], w.pick(("direct", "by hand", "parts", "reducer"))
    total = _fragment(w, shape if way == "parts" else (count, size), dtype, True)
    update = "{0} += {1}" if kind == "sum" else f"{{0}} = T.{kind[-3:]}({{0}}, {{1}})"
    if way == "reducer":
        w.write(f'{total} = T.alloc_reducer({total.shape}, T.{dtype}, op="{kind[-3:]}")', f"T.fill({total}, 1)")
    with stepping(w, 30), w.indented(f"for {choice} in T.serial({count}):"):
        source = w.read(tiles.some(w, shape, wide=False, reuse=20))
        cells, value = f"for i, j in T.Parallel({listed(shape)}):", f"T.{dtype}({source.at('i', 'j')})"
        if way in ("parts", "reducer"):
            place = total.at("i", "j") if way == "parts" else total.at(choice, "ji"[dim])
            w.write(cells, f"    {update.format(place, f'{value} + {choice}')}")
        elif way == "direct":
            w.write(f"T.reduce_{kind}({source}, {total}[{choice}, :], dim={dim - 2}, clear=False)")
        else:
            part = _fragment(w, (size,), dtype, True)
            w.write(f"T.reduce_{kind}({source}, {part}, dim={dim - 2})")
            w.write(f"for i in T.Parallel({size}):", f"    {update.format(total.at(choice, 'i'), part.at('i'))}")
        if w.chance(10):
            tensors.store(w, total)
    if way == "parts":
        parts, total = total, _fragment(w, (size,), dtype, True)
        w.write(f"T.reduce_{kind}({parts}, {total}, dim={dim})")
    tensors.store(w, total)


def rows(w, stepping):
    """A loop walks a fragment by rows or by a few columns, and may change them."""
    m, n = w.shape(2)
    tile = tiles.fresh(w, (m, n), "int32", "fragment", sliced=0)
    width = w.pick([width for width in (1, 2, 4) if n % width == 0])
    line, strip = _fragment(w, (n,), "int32", True), _fragment(w, (m, width), "int32", True)
    with stepping(w, 0) as index:
        row, start = f"({index} * {w.pick((1, 5))} + {w.position(3)}) % {m}", f"{index} % {n // width} * {width}"
        forms = [
            (f"j in T.Parallel({n})", f"{line}[j] += {tile}[{row}, j]"),
            (f"j in T.Parallel({n})", f"{tile}[{row}, j] = ({tile}[{row}, j] + {line}[j] + j) % 9 - 4"),
            (f"i, j in T.Parallel({m}, {width})", f"{strip}[i, j] += {tile}[i, {start} + j]"),
            (f"i, j in T.Parallel({m}, {width})", f"{tile}[i, {start} + j] = ({strip}[i, j] + i) % 9 - 4"),
            (f"i in T.Parallel({m})", f"{strip}[i, 0] += {tile}[i, {start}] * {tile}[{row}, i % {n}]"),
        ]
        for header, statement in (w.pick(forms) for _ in range(w.between(1, 3))):
            w.write(f"for {header}:", f"    {statement}")
    for each in line, strip, tile:
        tensors.store(w, each)


def transposed(w, stepping):
    """A tile, or an input, is written to an output with its dimensions swapped."""
    m, n = w.shape(2)
    dtype = w.dtype(False)
    value = f"{w.tensor('source', (m, n), dtype)}[i, j]"
    if w.chance(60):
        value = element(w.read(tiles.some(w, (m, n), dtype, False)), "i", "j")
    place = tensors.output_element(w, [("j", n), ("i", m)], dtype)
    w.write(tiles.parallel(w, (m, n))[0], f"    {place} = {value}")


def neighbours(w, stepping):
    """Each step takes a few neighbouring elements, perhaps in a loop of its own, and writes as many."""
    (m, n), count, dtype = w.shape(2), w.pick((2, 2, 4, 3)), w.pick(("float16", "float32", "int8", "bfloat16"))
    source = w.tensor("source", (m, n * count - w.pick((0, 0, 8, 1))), dtype) if n > 4 else None
    if not source or w.chance(30):
        source = tiles.fresh(w, (m, n * count), dtype, "shared", sliced=0).name
    out, starts, extents = tensors.output(w, (m, n * count), dtype, [*w.blocks, *w.steps])
    target, total = Tile(out, "global", dtype, False, starts, extents), w.name("total")
    with w.indented(f"for i, j in T.Parallel({m}, {n}):"):
        w.write(f"{total} = T.alloc_var(T.float32, 1.0)", f"for r in T.serial({count}):")
        w.write(f"    term = {source}[i, j * {count} + r]", f"    {total} += term * (r - 1)")
        for member in range(count)[:: w.pick((1, -1))]:
            value = f"{total} + {source}[i, j * {count} + {(member + 1) % count}]"
            w.write(f"{target.at('i', f'j * {count} + {member}')} = {value}")


def packed_product(w, stepping):
    """One operand is widened from 2-bit codes in each step."""
    m, n, k = w.pick((16, 8, 64, 24)), w.threads // 2 if w.tidy else 32, w.pick((32, 64))
    dtype, turned, per_word = w.pick(("float16", "bfloat16")), w.chance(70), w.pick((4, 2))
    shape, is_left = tiles.turn((k, n), turned), w.chance(25)
    total = _fragment(w, tiles.turn((m, n), is_left), "float32", True)
    with stepping(w, 80):
        other = tiles.fresh(w, (m, k), dtype, "shared", sliced=0)
        codes = tiles.fresh(w, (shape[0], shape[1] // per_word), w.pick(("int8", "int32")), "shared", sliced=0)
        scale = tiles.fresh(w, shape[:1], dtype, "shared", sliced=0)
        weights = w.allocate(shape, dtype, w.pick(("shared", "fragment")), False, sliced=0)[1]
        code = f"T.float32({codes}[i, j // {per_word}] >> j % {per_word} * 2 & 3)"
        w.write(f"for i, j in T.Parallel({listed(shape)}):", f"    {weights}[i, j] = ({code} - 2) * {scale}[i]")
        sides = ((weights, other), (not turned, True)) if is_left else ((other, weights), (False, turned))
        w.write(tiles.product(*sides[0], total, sides[1]))
        w.unread = [tile for tile in w.unread if tile not in (other, codes, scale)]
    tensors.store(w, total)


def lookups(w, stepping):
    """A serial loop adds the rows that a tensor names, under conditions on what it has loaded."""
    n, steps, dtype = w.shape(1)[0], w.pick((2, 4, 7, 11, 12)), w.pick(("float32", "int32", "float16", "int8"))
    table, places = w.tensor("table", (w.pick((3, 5)), n), dtype), w.tensor("places", (steps, 2), "int32")
    total, k = _fragment(w, (n,), "int32", True), w.name("k")
    place, other = f"{places}[{k}, 0]", f"{places}[{k}, 1]"
    tests = f"{place} >= 0", f"{k} % 3 != 1", f"{place} > 1 or {other} > 0", f"{k} > 0 and {other} < 2"
    term = f"T.int32({table}[T.abs({place}), j]) * {w.pick((other, k, f'({other} if j > 2 else 3)'))}"
    with w.indented(f"for {k} in T.serial({w.pick((steps, steps, f'1, {steps} - T.abs({places}[0, 1])'))}):"):
        headers = [f"if {w.pick(tests)}:", f"for j in T.Parallel({n}):"][:: w.pick((1, -1))]
        w.write(headers[0], f"    {headers[1]}", f"        {total}[j] += {term}")
        if headers[0].startswith("if") and w.chance(40):
            w.write("else:", f"    {headers[1]}", f"        {total}[j] -= {other}")
    tensors.store(w, total)


def columns(w, stepping):
    """A product of two shared tiles, or of one and a tensor, by plain loops."""
    (m, n), depth, dtype = w.shape(2), w.pick((4, 8, 16, 6, 24)), w.pick(("float32", "float16", "int8"))
    left, right = (tiles.fresh(w, (size, depth), dtype, "shared", sliced=0) for size in (m, n))
    left = w.tensor("source", (max(1, m - w.pick((0, 3))), depth), dtype) if w.chance(40) else left
    total, d = _fragment(w, (m, n), "int32", True), w.name("d")
    headers = [f"for {d} in T.serial({depth}):", f"for i, j in T.Parallel({m}, {n}):"][:: w.pick((1, -1))]
    term = f"T.int32({left}[i, {d}]) * T.int32({right}[j, {d}])"
    w.write(headers[0], f"    {headers[1]}", f"        {total}[i, j] += {term}")
    tensors.store(w, total)


def meetings(w, stepping):
    """Several steps of a parallel loop update one element of a fragment."""
    (m, n), parts = w.shape(2), w.pick((1, 2, 4))
    source, total = w.read(tiles.some(w, (m, n), wide=False)), _fragment(w, (m, parts), "int32", True)
    place = total.at(w.pick(("i", "i", "i", 0, "i // 2")), w.pick((0, f"j % {parts}", f"j * {parts} // {n}")))
    update = w.pick(("{0} += {1}", "{0} = T.max({0}, {1})", "if j != 1: {0} -= {1}"))
    with stepping(w, 0):
        w.write(f"for i, j in T.Parallel({m}, {n}):", "    " + update.format(place, f"T.int32({source.at('i', 'j')})"))
    tensors.store(w, total)


def assumption(w, stepping):
    """Something true of a dynamic size."""
    if w.dynamic:
        size = w.pick(w.dynamic)
        value = w.values[size]
        w.head.append(f"T.assume({w.pick((f'{size} % {value & -value or 1} == 0', f'{size} >= {value}'))})")


FORMS = {
    running_total: 4,
    rows: 4,
    transposed: 2,
    neighbours: 3,
    packed_product: 3,
    lookups: 3,
    columns: 2,
    meetings: 3,
    assumption: 3,
}
