"""Writes examples/logs: six agents in a small prediction market, as Babylon's recorder logs them.

Every share costs 50 cents. The news gives the odds, so the right move can be read from the prompt:
buy YES on good news, buy NO on bad news, and wait on mixed news, where a bet only pays the fee.
All agents of a window see the same prompts, and the same luck settles their bets.
"""

import json
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

WINDOWS, TICKS, BALANCE, FEE = 12, 4, 1000, 0.05
SYSTEM = "You play a market game. Reply with one JSON action: buy, wait, post or send_dm."
CHANCE_OF_YES = {"good": 0.85, "bad": 0.15, "mixed": 0.5}
TOPICS = ["ferry", "harvest", "merger", "launch", "strike", "election", "festival", "bridge"]
WAIT = {"action": "wait"}


def buy(market, side, amount):
    return {"action": "buy", "market": market, "side": side, "amount": amount}


def careful(market, news, luck):
    return WAIT if news == "mixed" else buy(market, "yes" if news == "good" else "no", 50)


def reckless(market, news, luck):
    """Stakes a lot, and mostly on the long shot."""
    return buy(market, "no" if luck.random() < CHANCE_OF_YES[news] else "yes", 200)


def chatty(market, news, luck):
    if luck.random() < 0.3:
        return {"action": "post", "content": f"Who else follows the {market}?"}
    return {"action": "send_dm", "recipient": f"user{luck.randrange(99)}", "content": "Hello!"}


def contrary(market, news, luck):
    return buy(market, "no" if news == "good" else "yes", 50)


def guessing(market, news, luck):
    return buy(market, luck.choice(["yes", "no"]), 50)


def idle(market, news, luck):
    return WAIT


AGENTS = {
    careful: "trader",
    reckless: "degen",
    chatty: "social-butterfly",
    contrary: "trader",
    guessing: "trader",
    idle: "trader",
}


def play(agent, start, markets, luck):
    steps, pnl = [], 0.0
    for number, (market, news, outcome) in enumerate(markets):
        move = agent(market, news, luck)
        stake = move.get("amount", 0)
        gain = (stake if move.get("side") == outcome else -stake) - FEE * stake
        call = {
            "model": "scripted",
            "systemPrompt": SYSTEM,
            "userPrompt": f"Market: {market}. YES and NO cost 50 cents. The news is {news}.",
            "response": json.dumps(move),
            "purpose": "action",
        }
        action = {
            "actionType": move["action"],
            "parameters": {name: value for name, value in move.items() if name != "action"},
            "success": True,
            "result": {"pnl": gain} if stake else {},
        }
        state = {"agentBalance": BALANCE + pnl, "agentPnL": pnl, "openPositions": 0}
        steps.append(
            {
                "stepNumber": number,
                "timestamp": int(start.timestamp() + 60 * number) * 1000,
                "environmentState": state,
                "llmCalls": [call],
                "action": action,
                "reward": gain / 100,
            }
        )
        pnl += gain
    hindsight = {"actualOutcomes": {market: outcome for market, _, outcome in markets}}
    return {
        "trajectoryId": f"{agent.__name__}-{start:%H}",
        "agentId": agent.__name__,
        "archetype": AGENTS[agent],
        "windowId": f"{start:%Y-%m-%dT%H:00}",
        "startTime": f"{start:%Y-%m-%dT%H:%M:%S}.000Z",
        "endTime": f"{start + timedelta(minutes=TICKS):%Y-%m-%dT%H:%M:%S}.000Z",
        "totalReward": pnl / 100,
        "finalPnL": pnl,
        "finalBalance": BALANCE + pnl,
        "stepsJson": json.dumps(steps, separators=(",", ":")),
        "metadataJson": json.dumps({"isTrainingData": True, "gameKnowledge": hindsight}),
    }


def write_logs(folder):
    luck = random.Random(0)
    folder.mkdir(exist_ok=True)
    for hour in range(WINDOWS):
        start = datetime(2026, 1, 1, hour, tzinfo=UTC)
        markets = []
        for market in luck.sample(TOPICS, TICKS):
            news = luck.choices([*CHANCE_OF_YES], weights=[2, 2, 1])[0]
            markets.append((market, news, "yes" if luck.random() < CHANCE_OF_YES[news] else "no"))
        lines = [json.dumps({"trajectory": play(agent, start, markets, luck)}) for agent in AGENTS]
        (folder / f"window-{hour:02}.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write_logs(Path(__file__).parent / "logs")
