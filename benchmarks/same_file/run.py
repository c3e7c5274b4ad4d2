"""Measures rows: the peers' trials, and then rounds in which the sides take turns."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.programs import Work
from benchmarks.prompt_cache import first_token_seconds
from benchmarks.same_file import race
from benchmarks.same_file.ours import Loading, Timer, held_bytes
from benchmarks.same_file.peers import Build, Setting, first_settings, variants
from benchmarks.same_file.results import Record, Results, Round
from benchmarks.same_file.rows import Row
from halfbyte.kernels.cpu.backend import CpuBackend
from halfbyte.modules.model.runner import Runner


@dataclass
class Run:
    results: Results
    commit: str
    builds: Mapping[tuple[str, bool], Build]  # by the peer, and whether it is held to AVX2
    file_of: Callable[[Row, int | None], Path]  # with only so many layers
    bandwidth: Callable[[], float]
    _loaded: dict[Loading, Runner] = field(default_factory=dict)  # the last one alone

    def trials(self, name: str, row: Row) -> list[Setting]:
        """Runs those that the results lack, and gives the settings that are left."""
        record = self.results.records.setdefault(name, Record())
        if row.restart:
            return []
        while len(record.trials) < race.TRIALS:
            gguf, settings = self.file_of(row, row.trial_layers), self._field(row, record)
            rates = {str(each): self._try(each, row, gguf) for each in settings}
            for peer in {each.peer for each in settings}:
                if not any(rates[str(each)] for each in settings if each.peer == peer):
                    raise SystemExit(f"{peer} ran {name} with none of its settings")
            record.trials.append(rates)
            self._note(f"{name}, trial {len(record.trials)}", rates)
        return self._field(row, record)

    def rounds(self, name: str, row: Row, count: int) -> None:
        """Runs those that the results lack. A row's rounds are all of one commit, so it may start again."""
        record = self.results.records[name]
        if len(record.rounds) >= count:
            return
        gguf = self.file_of(row, None)
        if row.restart:
            kernels = CpuBackend(self.results.setup.threads).description
            one_round = partial(self._restart_round, row, gguf)
        else:
            runner = self._runner(Loading.of(row, gguf))
            kernels, timer = runner.kernels, Timer(runner, row.work)
            one_round = partial(self._round, row, record, gguf, timer)
            record.held_share = held_bytes(runner, gguf) / gguf.stat().st_size if row.weighed else None
        if (record.commit, record.kernels) != (self.commit, kernels):
            record.commit, record.kernels, record.rounds = self.commit, kernels, []
        while len(record.rounds) < count:
            record.rounds.append(last := one_round())
            self._note(f"{name}, round {len(record.rounds)}", {"halfbyte": last.ours, **last.peers})

    def _round(self, row: Row, record: Record, gguf: Path, timer: Timer) -> Round:
        """Our turn comes at another place in each round."""
        settings = self._field(row, record)
        place = len(record.rounds) % (len(settings) + 1)

        def rates(some: list[Setting]) -> dict[str, float]:
            return {str(each): self._rate(each, row, gguf, row.work) for each in some}

        earlier, ours = rates(settings[:place]), timer.rate()
        reading = (ours * timer.token_bytes, self.bandwidth()) if row.work.new_tokens else ()
        return Round(ours, earlier | rates(settings[place:]), *reading)

    def _restart_round(self, row: Row, gguf: Path) -> Round:
        tokens = row.work.prompt_tokens
        seconds = first_token_seconds(gguf, self.results.setup.threads, tokens)
        return Round(
            tokens / seconds.after_restart, {"halfbyte --prompt-cache 0": tokens / seconds.without_cache}
        )

    def _field(self, row: Row, record: Record) -> list[Setting]:
        first = [each for peer in self.results.setup.peers for each in first_settings(peer, row)]
        return race.field(first, partial(variants, row=row), record.passes, row.long)

    def _rate(self, setting: Setting, row: Row, gguf: Path, work: Work) -> float:
        return self.builds[setting.peer, row.avx2].rate(setting.flags, gguf, work, self.results.setup.threads)

    def _try(self, setting: Setting, row: Row, gguf: Path) -> float:
        try:
            return self._rate(setting, row, gguf, row.trial_work)
        except SystemExit as failure:
            print(f"{setting} is out of the race: {failure}", file=sys.stderr)
            return 0.0

    def _runner(self, loading: Loading) -> Runner:
        if loading not in self._loaded:
            self._loaded.clear()
            self._loaded[loading] = loading.load(self.results.setup.threads)
        return self._loaded[loading]

    def _note(self, title: str, rates: Mapping[str, float]) -> None:
        self.results.save()
        print(f"{title}: {', '.join(f'{name}: {rate:.1f}' for name, rate in rates.items())}", file=sys.stderr)
