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
_ANSWERED = "answered"


class _Answered(Message):
    """A device's last answer. The answer's bytes follow it."""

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
        path = self.folder / _ANSWERED
        self._last: _Answered | None
        self._last, self._reply = _Answered.unframed(path.read_bytes()) if path.exists() else (None, b"")
        self._unsaved = False

    def answer(self, work: Work, request: bytes, release: Release) -> list[Buffer]:
        """Raises `OutOfRange` if the vector cannot be sent, and `Refused` for an order that must not be obeyed."""

        def checked(group_size: int) -> tuple[Floats, int]:
            vector, weight = release(group_size)
            if not usable(vector[None])[0]:
                raise OutOfRange("The update is not finite.")
            return vector, weight

        if self.job.protection == "plain" and not self.job.unit:
            return self._plain(work, checked)
        return [self._once(work, request, checked)]

    def _once(self, work: Work, request: bytes, release: Release) -> bytes:
        """Each answer is stored before it is sent, and a repeated order gets the same bytes, at no new charge.

        Two answers to one request, or one round summed with two sets of members, would expose the difference.
        """
        self._save()
        last, place, masked = (
            self._last,
            (work.ask.step, work.turn, work.stage),
            self.job.protection == "masked",
        )
        if last and last.place == place and self._reply:
            return self._reply
        require(last is None or last.place < place, "This device has moved past that sum.")
        last_round, secrets = last.last_round if last else None, b""
        if not work.ask.statistics:
            asked = work.ask.round, work.turn
            if masked and work.stage != Stage.ADVERT:
                require(last_round == asked, "The sum is another round's.")
            else:
                require(last_round is None or last_round < asked, "That round is over.")
            last_round = asked
        if masked:
            reply, secrets = self._masked(work, request, release)
        elif self.job.protection == "paillier":
            reply = self._encrypted(work, request, release)
        else:
            reply = b"".join(self._plain(work, release))
        self._last = _Answered(format=1, place=place, last_round=last_round, secrets=secrets)
        self._reply, self._unsaved = reply, True
        self._save()
        return reply

    def _save(self) -> None:
        if self._last and self._unsaved:
            write_private(self.folder / _ANSWERED, self._last.framed(self._reply))
            self._unsaved = False

    def _plain(self, work: Work, release: Release) -> list[Buffer]:
        form, (vector, weight), codes = PlainFormat.of(self.job, work.ask, self.offer.dtype), release(1), b""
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

    def _masked(self, work: Work, request: bytes, release: Release) -> tuple[bytes, bytes]:
        """The reply, and the secrets that the next stage needs."""
        if work.stage == Stage.ADVERT:
            roster = Roster.from_bytes(request)
            self._check_terms(work, roster.sum_id, roster.length, roster.statistics, roster.min_group)
            device = Device.join(
                roster, self.member.id, self.member.identity, joined=set(), min_group=self.job.min_group
            )
            return device.advert.to_bytes(), device.save()
        require(self._last and self._last.secrets, "This device is not in that sum.")
        assert self._last
        roster = (device := Device.restore(self._last.secrets)).roster
        self._check_terms(work, roster.sum_id, roster.length, roster.statistics, roster.min_group)
        reply = self._next_stage(device, work, request, release)
        return reply, b"" if work.stage == Stage.REVEAL else device.save()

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


def forget_secrets(jobs: Path, current: str | None) -> None:
    """Of jobs that have ended, even while the device was away, keep only what stops a server from asking again."""
    for path in list(jobs.glob("*/*")):
        if path.name.startswith("."):  # A write that a crash cut short.
            path.unlink()
        elif path.parent.name == current:
            continue
        elif path.name != _ANSWERED:
            path.unlink()
        else:
            last, reply = _Answered.unframed(path.read_bytes())
            if last.secrets or reply:
                write_private(path, last.model_copy(update={"secrets": b""}).framed())
