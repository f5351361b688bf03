"""Simulated episodes as the files of Babylon's recorder."""

import json
import uuid
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from ratoon.core.files import check_empty, replacing
from ratoon.core.trajectories import Trajectory
from ratoon.formats import to_babylon_row
from ratoon.formats.json_text import to_json
from ratoon.tasks.trading.seat import Seat, record
from ratoon.tasks.trading.simulation import SimulateConfig


class Recorder:
    """Writes a file for each episode, into a folder that held nothing.

    Attributes:
        written: How many so far.
    """

    def __init__(self, folder: Path, config: SimulateConfig) -> None:
        check_empty(folder)
        self.written = 0
        self._folder, self._config = folder, config
        self._batch = uuid.uuid4().hex[:12]  # so that two simulations can share a store

    def write(self, seat: Seat, agent: str, model: str, start: datetime) -> None:
        """Write a finished episode."""
        config, played = self._config, record(seat)
        limit = {"maxTokens": config.max_tokens}
        steps = []
        for step in played.steps:
            call = replace(step.calls[0], model=model, temperature=config.temperature, extra=limit)
            steps.append(replace(step, time=start, calls=(call,)))
        is_training_data = config.split == "train"
        trajectory = replace(
            played,
            id=f"{self._batch}-{self.written:06}",
            agent_id=agent,
            steps=tuple(steps),
            start=start,
            end=datetime.now(UTC),
            is_training_data=is_training_data,
            is_evaluation=not is_training_data,
            metadata={"isTrainingData": is_training_data, "gameKnowledge": {}},
            extra={"rewardComponents": {"environmentReward": played.total_reward}},
        )
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._folder / f"{trajectory.id}.json") as draft:
            draft.write_text(_text(trajectory), encoding="utf-8")
        self.written += 1


def _text(trajectory: Trajectory) -> str:
    row = to_babylon_row(trajectory)
    row |= {
        name: row[name].isoformat("T", "milliseconds") + "Z" for name in ("startTime", "endTime")
    }
    calls = [
        {**call, "stepNumber": step["stepNumber"], "callIndex": index}
        for step in json.loads(row["stepsJson"])
        for index, call in enumerate(step["llmCalls"])
    ]
    return to_json({"trajectory": row, "llmCalls": calls})
