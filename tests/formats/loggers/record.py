"""Write python/ with elizaos-plugin-trajectory-logger 2.0.0a5 from PyPI."""

import asyncio
from pathlib import Path

import elizaos_plugin_trajectory_logger as logger

OUTPUT = Path(__file__).parent / "python"
NOW = 1767258300000


async def play(service, agent, move, pnl):
    episode = service.start_trajectory(agent, scenario_id="rain", metadata={"desk": "north"})
    for tick in range(3):
        state = logger.EnvironmentState(
            timestamp=NOW + tick, agent_balance=100, agent_points=0, agent_pnl=0, open_positions=0
        )
        step = service.start_step(episode, state)
        if tick < 2:
            call = logger.LLMCall(
                call_id=f"{agent}-{tick}",
                timestamp=NOW,
                model="scripted",
                system_prompt="Trade well.",
                user_prompt=f"Tick {tick}. Move?",
                response=move,
                temperature=0.5,
                max_tokens=16,
                purpose="action",
            )
            service.log_llm_call(step, call)
        action = logger.ActionAttempt(
            attempt_id="",
            timestamp=NOW,
            action_type=move,
            action_name=move,
            parameters={"amount": 5},
            success=True,
        )
        service.complete_step(episode, step, action=action, reward=pnl / 4)
    await service.end_trajectory(episode, "completed", {"final_pnl": pnl})


service = logger.TrajectoryLoggerService()
asyncio.run(play(service, "ada", "buy", 4.0))
asyncio.run(play(service, "bob", "wait", 0.0))
episodes = service.get_all_trajectories()
options = logger.ExportOptions("sample", episodes, output_dir=str(OUTPUT))
logger.export_for_openpipe_art(options)
logger.export_grouped_for_grpo(options)
(OUTPUT / "episodes.jsonl").write_text("".join(f"{e.model_dump_json()}\n" for e in episodes))
