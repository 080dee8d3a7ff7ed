"""Puts what a device releases under the job's protection, stage by stage."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tierfed.core.arrays import Floats
from tierfed.core.compression import from_int8, to_int8
from tierfed.core.job import Job
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.trust.files import write_private
from tierfed.privacy.fixed_point import OutOfRange
from tierfed.privacy.masks import Device, Roster, Stage
from tierfed.privacy.masks.messages import Inbox, Peers, Quorum, Survivors
from tierfed.privacy.wire import Buffer, Enrolled, Refused, require
from tierfed.protocol.credentials import Role
from tierfed.protocol.field.messages import Count, Message, Offer, Work
from tierfed.protocol.field.sums import PlainFormat
from tierfed.protocol.tiers import usable

Release = Callable[[int], tuple[Floats, int]]  # From the size of the group, a vector and its weight.


class _Answered(Message):
    """A device's last answer in a masked sum. The answer's bytes follow it."""

    format: int
    place: tuple[Count, Count, Count]  # Step, turn and stage.
    last_round: tuple[Count, Count] | None  # The last (round, turn) that it joined.
    secrets: bytes


@dataclass
class Sender:
    offer: Offer
    job: Job
    member: Membership
    folder: Path

    def __post_init__(self) -> None:
        self._residual: Floats | float = 0.0

    def answer(self, work: Work, request: bytes, release: Release) -> list[Buffer]:
        """Raises `OutOfRange` if the vector cannot be sent, and `Refused` for an order that must not be obeyed."""

        def checked(group_size: int) -> tuple[Floats, int]:
            vector, weight = release(group_size)
            if not usable(vector[None])[0]:
                raise OutOfRange("The update is not finite.")
            return vector, weight

        if self.job.protection == "masked":
            return [self._masked(work, request, checked)]
        if self.job.protection == "paillier":
            return [self._encrypted(work, request, checked)]
        form, (vector, weight), codes = PlainFormat.of(self.job, work.ask, self.offer.dtype), checked(1), b""
        if form.compressed:
            owed = vector[: form.compressed] + self._residual
            codes = to_int8(owed)
            self._residual = owed - from_int8(codes, len(owed))
        return form.write(vector, weight, codes)

    def _check_terms(self, work: Work, sum_id: bytes, length: int, statistics: bool, min_group: int) -> None:
        expected = work.ask.sum_id(work.turn), work.ask.length, work.ask.statistics, self.job.min_group
        require((sum_id, length, statistics, min_group) == expected, "The sum's terms are not the job's.")

    def _encrypted(self, work: Work, request: bytes, release: Release) -> bytes:
        from tierfed.privacy.paillier import Terms, encrypt_upload

        terms, me = Terms.from_bytes(request), self.member
        self._check_terms(work, terms.sum_id, terms.length, terms.statistics, terms.min_group)
        require(terms.key.n.bit_length() >= self.job.key_bits, "The key is shorter than the job says.")
        return encrypt_upload(
            terms, me.id, me.identity, *release(1), root=me.root, min_group=self.job.min_group
        ).to_bytes()

    def _masked(self, work: Work, request: bytes, release: Release) -> bytes:
        """Each answer is stored before it is sent, and a repeated order gets the same bytes.

        Two answers to one request, or one round summed with two sets of members, would expose the difference.
        """
        path, place = self.folder / "answered", (work.ask.step, work.turn, work.stage)
        last, reply = _Answered.unframed(path.read_bytes()) if path.exists() else (None, b"")
        if last and last.place == place and reply:
            return reply
        require(last is None or last.place < place, "This device has moved past that sum.")
        last_round = last.last_round if last else None
        if work.stage == Stage.ADVERT:
            roster = Roster.from_bytes(request)
            self._check_terms(work, roster.sum_id, roster.length, roster.statistics, roster.min_group)
            if not work.ask.statistics:
                require(last_round is None or last_round < (work.ask.round, work.turn), "That round is over.")
                last_round = work.ask.round, work.turn
            device = Device.join(
                roster, self.member.id, self.member.identity, joined=set(), min_group=self.job.min_group
            )
            reply = device.advert.to_bytes()
        else:
            require(last and last.secrets and last.place[:2] == place[:2], "This device is not in that sum.")
            assert last
            device = Device.restore(last.secrets)
            roster = device.roster
            self._check_terms(work, roster.sum_id, roster.length, roster.statistics, roster.min_group)
            require(
                work.ask.statistics or last_round == (work.ask.round, work.turn),
                "The sum is another round's.",
            )
            reply = self._next_stage(device, work, request, release)
        secrets = b"" if work.stage == Stage.REVEAL else device.save()
        write_private(
            path, _Answered(format=1, place=place, last_round=last_round, secrets=secrets).framed(reply)
        )
        return reply

    def _next_stage(self, device: Device, work: Work, request: bytes, release: Release) -> bytes:
        match work.stage:
            case Stage.SHARES:
                return device.share(Peers.from_bytes(request), self._enrolled(work)).to_bytes()
            case Stage.UPLOAD:
                return device.upload(
                    Inbox.from_bytes(request), *release(len(device.roster.members))
                ).to_bytes()
            case Stage.CONFIRM:
                return device.confirm(Survivors.from_bytes(request)).to_bytes()
            case Stage.REVEAL:
                return device.reveal(Quorum.from_bytes(request)).to_bytes()
        raise Refused("A masked sum has no such stage.")

    def _enrolled(self, work: Work) -> Enrolled:
        """Peers' keys, on the root's word and not the server's."""
        peers = (self.member.verify(credential, Role.DEVICE) for credential in work.credentials)
        return {peer.id: peer.key for peer in peers}

    def forget_secrets(self) -> None:
        """When the job ends, keep only the marks that stop a server from asking again."""
        if (path := self.folder / "answered").exists():
            last, _ = _Answered.unframed(path.read_bytes())
            write_private(path, last.model_copy(update={"secrets": b""}).framed())
        (self.folder / "method").unlink(missing_ok=True)
