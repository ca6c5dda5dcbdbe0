"""The forecast for a live store, and the messages that come from it."""

from dataclasses import replace

from rbstorage import trial
from rbstorage.format.manifest import Manifest
from rbstorage.format.placement import RAM
from rbstorage.format.schema import is_next_of, show_keys
from rbstorage.geometry import guessed_rate, with_all_frames
from rbstorage.options import Options
from rbstorage.pool import Pool
from rbstorage.space import verdict
from rbstorage.space.forecast import Evidence, Forecast, Need, Rate, forecast
from rbstorage.space.sharing import WORTHWHILE_SHARE
from rbstorage.space.verdict import Machine
from rbstorage.store.capacity import measurement
from rbstorage.store.capacity.budget import Budget
from rbstorage.store.capacity.growth import Growth
from rbstorage.store.capacity.maintenance import Maintenance
from rbstorage.store.capacity.measurement import WrittenRows
from rbstorage.system import io
from rbstorage.units import format_size

# A full ring that holds this much more than its rate explains has scattered rows.
_SCATTERED_EXCESS = 1.25


def frame_keys(manifest: Manifest) -> str:
    keys = [column.field.key for column in manifest.columns if column.kind is not None]
    return show_keys(key for key in keys if not is_next_of(key, keys))


class Outlook:
    """Callers hold the lock. `pending_rows` are those of a write that has not landed."""

    def __init__(
        self,
        growth: Growth,
        budget: Budget,
        pool: Pool,
        rows: WrittenRows,
        maintenance: Maintenance,
        options: Options,
    ) -> None:
        self._growth, self._budget, self._pool, self._rows = growth, budget, pool, rows
        self._maintenance, self._catalog, self._options = maintenance, pool.catalog, options
        # Whether this process's writer keeps rows by their rank, and not by their age.
        self.has_ranking_writer = False

    def machine(self) -> Machine:
        return self._budget.machine(self._pool.index_bytes)

    @property
    def is_full(self) -> bool:
        return self._rows.tally.length >= self._catalog.manifest.max_rows

    def frame_bytes(self) -> int:
        """Of the planes that rows use. Before the first sweep, that is all of them."""
        live_bytes = self._maintenance.live_bytes if self.is_full else 0
        return live_bytes or int(measurement.totals_of(self._pool).stored_bytes)

    def _rows_behind_frames(self, pending_rows: int) -> int:
        """Whose planes `frame_bytes` counts. Until the first sweep, overwritten rows are too."""
        length = self._rows.tally.length
        if not self.is_full:
            return length + pending_rows
        if self._maintenance.live_bytes:
            return length
        return max(self._growth.rows, length) + pending_rows

    def evidence(self, pending_rows: int) -> Evidence:
        manifest, frame_bytes = self._catalog.manifest, self.frame_bytes()
        factor = measurement.growth_in_final_form(self._pool)
        recent, latest = (
            each.compressed_worse(factor) for each in self._growth.rates(pending_rows)
        )
        rows = self._rows_behind_frames(pending_rows)
        batch_rows = max(self._growth.largest_batch, pending_rows)
        fewest, most = measurement.raw_bytes_between(manifest, self._rows) or (None, None)
        return Evidence(
            recent,
            latest,
            batch_rows,
            rows,
            frame_bytes,
            fewest,
            most,
            self.has_ranking_writer,
            overall=self._growth.overall_rate(pending_rows),
        )

    def forecast(self, evidence: Evidence) -> Forecast:
        found = forecast(self._catalog.manifest, evidence)
        explained_bytes = evidence.rows * evidence.recent.stored_bytes
        if self.is_full and evidence.frame_bytes > _SCATTERED_EXCESS * explained_bytes:
            # It may get worse still, which advice must allow for.
            scattered = forecast(self._catalog.manifest, evidence._replace(scatters=True)).cautious
            cautious = max(found.cautious, scattered, key=lambda need: need.peak_bytes)
            return found._replace(cautious=cautious)
        return found

    def _forecast_for_advice(self, evidence: Evidence) -> Forecast:
        share = measurement.last_stored_share(self._pool)
        return self.forecast(evidence._replace(last_stored_share=share))

    def need(self, pending_rows: int = 0) -> Need:
        return self.forecast(self.evidence(pending_rows)).expected

    def guess(self, manifest: Manifest, rate: Rate, batch_rows: int) -> Forecast:
        """For a store that has no rows yet. Without a `rate`, it goes by shapes."""
        rate = rate if rate.planes else guessed_rate(manifest)
        return forecast(manifest, Evidence(rate, rate, batch_rows))

    def shortfall(self, evidence: Evidence, machine: Machine) -> str:
        """The need, the room and the remedies, without a full stop."""
        found = self._forecast_for_advice(evidence)
        manifest, need = self._catalog.manifest, found.expected
        message = self._describe(manifest, need, machine)
        if need.rate.stored_bytes < need.rate.raw_bytes * 0.95:
            ratio = need.rate.raw_bytes / need.rate.stored_bytes
            message += f" This counts on compression by {ratio:.1f}x, as measured lately."
        if self.has_ranking_writer:
            message += (
                " A max-value writer keeps scattered rows, so it counts on no sharing between them."
            )
        elif evidence.seems_shuffled:
            message += " The rows seem to be shuffled, so they may share more than this counts on."
        on_disk = machine.judge(need) == "ram"
        options = self._better_options(need)
        return f"{message} {verdict.remedies(found.cautious, machine, options, on_disk=on_disk)}"

    def _describe(self, manifest: Manifest, need: Need, machine: Machine) -> str:
        directory = str(self._budget.directory.path)
        message = verdict.describe(
            need, machine, directory, frame_keys(manifest), self._rows.tally.length
        )
        return message if io.HAS_MEMFD else f"{message} This system has no RAM fallback."

    def _better_options(self, need: Need) -> list[str]:
        manifest = self._catalog.manifest
        rows = measurement.latest_dense_rows(manifest, self._rows, need.batch_steps)
        is_raw = self._options.compression == "none" and measurement.compression_pays(self._pool)
        return ['compression="zstd"'] * is_raw + self._all_frames(manifest, rows, need)

    def _all_frames(self, manifest: Manifest, rows: trial.Rows, need: Need) -> list[str]:
        """That option, if a trial on `rows` shows that it would make the ring much smaller."""
        if self._options.shares_all or not rows:
            return []
        shared = with_all_frames(manifest, self._options)
        dense = {column.field.key for column in manifest.columns if column.kind is None}
        rows = {key: values for key, values in rows.items() if key in dense}
        added = trial.trial_rate(shared, rows, self._options.codec, trusts_next=True)
        column_bytes = tuple(column.row_bytes for column in shared.all_columns)
        size = replace(need, column_bytes=column_bytes, rate=need.rate.plus(added)).stored_bytes
        is_worthwhile = size <= WORTHWHILE_SHARE * need.stored_bytes and added.planes
        return [f'frames="all" (about {format_size(size)})'] if is_worthwhile else []

    def no_room_for_columns(
        self, wanted: Manifest, rows: trial.Rows, batch_rows: int
    ) -> str | None:
        """For a first write of `rows`. None if the ring should fit: then the cause is another."""
        machine, rate = self.machine(), trial.trial_rate(wanted, rows, self._options.codec)
        found = self.guess(wanted, rate, batch_rows)
        dense = found.expected.with_frames_times(0)
        if machine.judge(dense) != "no":
            return None
        options = self._all_frames(wanted, rows, found.expected)
        remedies = verdict.remedies(found.cautious, machine, options, on_disk=False)
        return f"{self._describe(wanted, dense, machine)} {remedies}."

    def when_full(self, pending_rows: int) -> str:
        """Sentences for a ring that ran out of room and cannot fit, or none."""
        if not self._growth.rows + pending_rows or not self._catalog.manifest.kinds:
            return ""
        # The search for room may have freed the failed write's own planes.
        evidence = self.evidence(pending_rows)._replace(rows=self._rows_behind_frames(0))
        machine, found = self.machine(), self._forecast_for_advice(evidence)
        steps = verdict.round_steps(machine.max_steps(found.cautious.resized, on_disk=False))
        if machine.judge(found.expected) != "no" or not steps:
            return ""
        size = format_size(found.expected.peak_bytes)
        others = "".join(f" Or use {each}." for each in self._better_options(found.expected))
        room = f"there is room for max_size={steps:_}"
        return f" The full buffer needs about {size}, and {room}.{others}"

    def how_long_ram_lasts(self, pending_rows: int) -> str:
        """How much the RAM fallback can still take, and for how many steps."""
        machine, need = self.machine(), self.need(pending_rows)
        spare = machine.room(need).ram_bytes - machine.held.ram_bytes
        spare = max(spare - self._budget.reserve_bytes(RAM), 0)
        # In RAM the planes stay as they were appended, whatever the backend.
        rate = max(self._growth.rates(pending_rows), key=lambda rate: rate.stored_bytes)
        steps = verdict.round_steps(int(spare / max(rate.stored_bytes, 1)))
        enough = ", which is enough for the full buffer" * (machine.judge(need) != "no")
        return f"{format_size(spare)} will last about {steps:,} more steps{enough}"
