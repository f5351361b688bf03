// Write typescript/ with the exporters of @elizaos/plugin-trajectory-logger 2.0.0-alpha.26 from npm.
// That package has no recorder of its own, so the episodes that it exports are spelled out here.
// The exporters never call @elizaos/core, which was a stub of the three names that they import.
import * as logger from "@elizaos/plugin-trajectory-logger";

const now = 1767258300000;

const step = (tick, move, pnl) => ({
  stepNumber: tick,
  timestamp: now + tick,
  environmentState: { agentBalance: 100, agentPoints: 0, agentPnL: 0, openPositions: 0 },
  llmCalls: tick < 2
    ? [{ systemPrompt: "Trade well.", userPrompt: `Tick ${tick}. Move?`, response: move, purpose: "action" }]
    : [],
  providerAccesses: [],
  action: { actionType: move, parameters: { amount: 5 }, success: true },
  reward: pnl / 4,
});

const episode = (agentId, move, pnl) => ({
  trajectoryId: `${agentId}-1`,
  agentId,
  scenarioId: "rain",
  startTime: now,
  endTime: now + 3,
  steps: [0, 1, 2].map((tick) => step(tick, move, pnl)),
  totalReward: pnl * 0.75,
  rewardComponents: { environmentReward: 0 },
  metrics: { episodeLength: 3, finalStatus: "completed", finalPnL: pnl },
  metadata: { trueProbabilities: { rain: 0.9 } },
});

const options = {
  datasetName: "sample",
  trajectories: [episode("ada", "buy", 4), episode("bob", "wait", 0)],
  outputDir: "typescript",
};
await logger.exportForOpenPipeART(options);
await logger.exportGroupedForGRPO(options);
await logger.exportGroupedByScenario(options);
