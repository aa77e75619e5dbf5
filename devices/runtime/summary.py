"""The table that says which rank runs where."""

from tabulate import tabulate

from ..comm.mpi_team import MpiTeam
from ..comm.transports import Transports

MOST_ROWS = 16


def placement_table(team: MpiTeam, transports: Transports) -> str:
    """Every rank must call it."""
    nodes = team.nodes()
    devices = team.tally(
        str(team.own.device or "set by the script") if team.rank < MOST_ROWS else ""
    )
    rows = [
        (member.rank, nodes.index(member.node), member.host, devices[member.rank])
        for member in team.members[:MOST_ROWS]
    ]
    lines = [
        f"{_count(team.size, 'rank')} on {_count(len(nodes), 'node')}, "
        f"collectives: {(transports.vendor or transports.host).describe()}"
        + (", hierarchical allreduce" if transports.hierarchical else ""),
        tabulate(rows, headers=("rank", "node", "host", "device"), disable_numparse=True),
    ]
    if team.size > MOST_ROWS:
        lines.append(f"and {_count(team.size - MOST_ROWS, 'more rank')}")
    return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
