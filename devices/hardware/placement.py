"""Which rank gets which device: pure functions of what the ranks of a machine see."""

from collections import Counter
from collections.abc import Sequence

from ..errors import ConfigurationError
from ..wording import name_ranks, name_values_by_rank, ranks_by_value
from .backend import Device, Status, Verdict
from .member import Member, ranks_sharing_devices
from .selection import Selection

_SHARE = "set RANKWISE_SHARE_DEVICES=1 to let ranks share a device"


def check_one_backend(selections: Sequence[Selection]) -> None:
    chosen = [selection.backend for selection in selections]
    if len(set(chosen)) == 1:
        return
    why_not = ranks_by_value(
        (rank, f"{name}: {verdict}")
        for rank, selection in enumerate(selections)
        for name, verdict in selection.verdicts.items()
        if name in chosen and verdict.status is not Status.READY
    )
    raise ConfigurationError(
        f"The ranks found different hardware: {name_values_by_rank(enumerate(chosen))}.\n"
        + "".join(f"On {name_ranks(ranks)}, {text}\n" for text, ranks in why_not.items())
        + "One job runs on one kind. Give every rank the same, or set RANKWISE_BACKEND=cpu."
    )


def assign_devices(
    members: Sequence[Member], verdicts: Sequence[Verdict], share: bool
) -> list[Device]:
    """Gives each rank a device that it sees. No two ranks get the same one, unless `share`."""
    by_rank = {member.rank: member for member in members}
    seen = dict(zip(by_rank, verdicts, strict=True))
    assigned: dict[int, Device] = {}
    for ranks in ranks_by_value((member.rank, member.machine) for member in members).values():
        options = {rank: seen[rank].devices for rank in ranks}
        matched = _match(options)
        left_out = [rank for rank in ranks if rank not in matched]
        if left_out and (not share or any(seen[rank].unshareable for rank in ranks)):
            raise ConfigurationError(_explain_shortage(left_out[0], matched, by_rank, seen))
        for rank in left_out:
            load = Counter(device.identity for device in matched.values())
            matched[rank] = min(options[rank], key=lambda device: load[device.identity])
        assigned |= matched
    return [assigned[member.rank] for member in members]


def check_distinct(members: Sequence[Member]) -> None:
    """Raises if two ranks have ended up on the same device."""
    for ranks in ranks_sharing_devices(members):
        first = next(member for member in members if member.rank == ranks[0])
        raise ConfigurationError(
            f"{name_ranks(ranks).capitalize()} are on the same device, {first.device} of "
            f"{first.host}. Give each its own, or {_SHARE}."
        )


def _match(options: dict[int, tuple[Device, ...]]) -> dict[int, Device]:
    """Finds a maximum matching. A rank takes its first free device, and moves only to make room."""
    owners: dict[str, tuple[int, Device]] = {}

    def assign(rank: int, tried: set[str]) -> bool:
        for device in sorted(options[rank], key=lambda device: device.identity in owners):
            if device.identity not in tried:
                tried.add(device.identity)
                if device.identity not in owners or assign(owners[device.identity][0], tried):
                    owners[device.identity] = rank, device
                    return True
        return False

    for rank in options:
        assign(rank, set())
    return dict(owners.values())


def _explain_shortage(
    left_out: int,
    matched: dict[int, Device],
    members: dict[int, Member],
    verdicts: dict[int, Verdict],
) -> str:
    # Grow the set of ranks that compete with this one, until it holds every device they see.
    rivals = {left_out}
    while True:
        wanted = {device.identity: device for r in rivals for device in verdicts[r].devices}
        holders = {rank for rank, device in matched.items() if device.identity in wanted}
        if holders <= rivals:
            break
        rivals |= holders
    rivals |= {
        member.rank
        for member in members.values()
        if member.machine == members[left_out].machine
        and all(device.identity in wanted for device in verdicts[member.rank].devices)
    }
    hosts = ", ".join(sorted({members[rank].host for rank in rivals}))
    limits = "; ".join(sorted({verdicts[rank].limited_by for rank in rivals} - {""}))
    visible = ", ".join(sorted(map(str, wanted.values())))
    obstacle = max(verdicts[rank].unshareable for rank in rivals)
    return (
        f"{len(rivals)} ranks on {hosts} ({name_ranks(rivals)}) but only {len(wanted)} "
        f"{'device is' if len(wanted) == 1 else 'devices are'} visible to them: {visible}"
        f"{f', with {limits}' if limits else ''}.\n"
        "Start no more ranks per node than it has devices, and show each rank its own"
        + (f". {obstacle}" if obstacle else f", or {_SHARE}.")
    )
