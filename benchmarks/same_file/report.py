"""The results as a Markdown table, and as ratios for the chart."""

from statistics import median

from benchmarks.same_file.results import Record, Results
from benchmarks.same_file.rows import ROWS, Row


def fastest_peer(record: Record) -> str:
    """Of the settings that ran in every round."""
    finalists = [name for name in record.rounds[0].peers if all(name in each.peers for each in record.rounds)]
    return max(finalists, key=lambda name: median(each.peers[name] for each in record.rounds))


def ratio(record: Record) -> float:
    """The median of the rounds' own ratios, which drift less than the speeds."""
    peer = fastest_peer(record)
    return median(each.ours / each.peers[peer] for each in record.rounds)


def ratios(results: Results) -> dict[str, float]:
    """Of the rows that are against a peer."""
    return {f"{row.title}: {_file(row)}": ratio(own) for row, own in _measured(results) if not row.restart}


def table(results: Results) -> str:
    measured, setup = _measured(results), results.setup
    lines = [
        "| Work | File | halfbyte, tokens/s | Peer | Ratio | Share of read bandwidth | The fastest peer |",
        "|---|---|--:|--:|--:|--:|---|",
        *(_line(row, record) for row, record in measured),
        "",
    ]
    records = [record for _, record in measured]
    facts = {
        "Processor": [f"{setup.processor}, {setup.threads} threads"],
        "halfbyte": [record.commit for record in records],
        "Kernels": [record.kernels for record in records],
        **{peer: [version] for peer, version in setup.peers.items()},
        "Rounds": [str(len(record.rounds)) for record in records],
    }
    if probes := [each.bandwidth / 1e9 for record in records for each in record.rounds if each.bandwidth]:
        facts["Read bandwidth"] = [f"{min(probes):.0f} to {max(probes):.0f} GB/s"]
    facts["Weights in memory, over the file's size"] = [
        f"{row.quantization} {record.held_share:.2f}" for row, record in measured if record.held_share
    ]
    lines += [f"- {name}: {'; '.join(dict.fromkeys(values))}" for name, values in facts.items() if values]
    return "\n".join(lines)


def _measured(results: Results) -> list[tuple[Row, Record]]:
    """In the order of the kinds of work."""
    found = [(row, own) for name, row in ROWS.items() if (own := results.records.get(name)) and own.rounds]
    titles = [row.title for row in ROWS.values()]
    return sorted(found, key=lambda pair: titles.index(pair[0].title))


def _file(row: Row) -> str:
    return f"{row.model_title}, {row.quantization}"


def _line(row: Row, record: Record) -> str:
    best, rounds = fastest_peer(record), record.rounds
    peer, _, flags = best.partition(" ")
    shares = [each.read_rate / each.bandwidth for each in rounds if each.read_rate and each.bandwidth]
    rates = median(each.ours for each in rounds), median(each.peers[best] for each in rounds)
    cells = (
        row.title,
        _file(row),
        *(f"{row.work.prompt_tokens / rate:.2f} s" if row.restart else f"{rate:.1f}" for rate in rates),
        f"{ratio(record):.2f}x",
        f"{median(shares):.0%}" if shares else "",
        f"{peer} `{flags}`",
    )
    return f"| {' | '.join(cells)} |"
