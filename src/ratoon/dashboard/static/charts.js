// Draws each <figure data-chart> with uPlot, in the dashboard and in a run's report.

const dark = matchMedia("(prefers-color-scheme: dark)");
const LIGHT = ["#1a7a4f", "#2563b8", "#c2570c", "#8e44ad", "#b8336a", "#0e7f8c", "#7a6a00", "#555"];
const DARK = ["#5ecb96", "#7fb2f7", "#f5a55b", "#c79bf2", "#f58fb8", "#5ad0dd", "#d9cc5a", "#bbb"];
const DASHES = [[], [7, 3], [2, 3]];
const HEIGHT = 150;
const FONT = "11px system-ui, sans-serif";
const WHOLE = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));

const drawn = new Map(); // by the element that holds a plot

function number(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(3)).toExponential();
  return String(size >= 1000 ? Math.round(value) : Number(value.toPrecision(4)));
}

const percent = (value) => `${number(100 * value)}%`;
const time = (seconds) => `${new Date(1000 * seconds).toISOString().slice(0, 16).replace("T", " ")} UTC`;

// Days, or times with the date under each day's first.
function timeLabels(_plot, ticks, _axis, _space, step) {
  const parts = ticks.map((tick) => time(tick).split(" "));
  return parts.map(([day, clock], at) => {
    if (step >= 86_400) return day;
    return day === parts[at - 1]?.[0] ? clock : `${clock}\n${day}`;
  });
}

// From the data, as uPlot gives a single time a range of a thousand days.
function span({ data: [xs] }, isTime) {
  const [low, high] = [xs[0], xs.at(-1)];
  const reach = isTime ? 600 : 1; // so that no two ticks are in one minute
  return high - low < reach ? [low - reach, high + reach] : [low, high];
}

function options(box, chart) {
  const isTime = chart.unit === "time";
  const [showX, showY] = [isTime ? time : String, chart.percent ? percent : number];
  const rules = { stroke: "#8883", width: 1 };
  const axis = { stroke: getComputedStyle(box).color, font: FONT, ticks: { show: false }, gap: 4 };
  // Without a cursor, the legend gives each line's last value.
  const reading = (plot, value, line, index) => {
    const shown = index == null ? plot.data[line].findLast((each) => each != null) : value;
    return shown == null ? "–" : showY(shown);
  };
  return {
    width: box.clientWidth,
    height: HEIGHT,
    padding: [8, isTime ? 36 : 22, 0, 0], // half of the last label may lie beyond the plot
    tzDate: (seconds) => uPlot.tzDate(new Date(1000 * seconds), "Etc/UTC"),
    cursor: { y: false, drag: { x: false, y: false } },
    scales: {
      x: { time: isTime, range: (plot) => span(plot, isTime) },
      y: {
        range(_, least, most) {
          const [low, high] = uPlot.rangeNum(least, most, 0.1, true);
          return [low, chart.percent && most <= 1 ? Math.min(high, 1) : high];
        },
      },
    },
    axes: [
      { ...axis, grid: { show: false }, ...(isTime ? { size: 36, space: Math.max(80, box.clientWidth / 10), values: timeLabels } : { size: 22, incrs: WHOLE }) },
      { ...axis, grid: rules, size: 50, space: 28, values: (_, ticks) => ticks.map(showY) },
    ],
    series: [
      { label: chart.unit, value: (_, x) => (x == null ? "last" : showX(x)) },
      ...chart.lines.map(({ name, place, points }) => {
        const colour = (dark.matches ? DARK : LIGHT)[place % LIGHT.length];
        return {
          label: name || "value",
          value: reading,
          stroke: colour,
          dash: DASHES[place % DASHES.length],
          width: 1.7,
          spanGaps: true,
          points: { show: points.length < 20, size: 5, fill: colour },
        };
      }),
    ],
  };
}

function point(plot, index) {
  const [steps] = plot.data;
  const at = steps[Math.max(0, Math.min(index, steps.length - 1))];
  plot.setCursor({ left: plot.valToPos(at, "x"), top: 1 });
}

function draw(box) {
  const source = box.closest("[data-chart]").dataset.chart;
  const key = [source, dark.matches, box.clientWidth].join();
  const before = drawn.get(box);
  if (before?.key === key || !box.clientWidth) return;
  const chart = JSON.parse(source);
  const tables = chart.lines.map(({ points }) => [0, 1].map((axis) => points.map((p) => p[axis])));
  const settings = options(box, chart);
  const index = before?.plot.cursor.idx;
  // What the reader pointed at or switched off stays so.
  for (const line of settings.series) {
    line.show = before?.plot.series.find(({ label }) => label === line.label)?.show ?? true;
  }
  settings.hooks = { ready: [(plot) => index != null && point(plot, index)] };
  before?.plot.destroy();
  const plot = new uPlot(settings, uPlot.join(tables), box);
  drawn.set(box, { key, plot });
}

const sizes = new ResizeObserver((changes) =>
  requestAnimationFrame(() => changes.forEach(({ target }) => target.isConnected && draw(target))),
);

function drawAll() {
  for (const [box, { plot }] of drawn) {
    if (box.isConnected && box.matches("[data-chart] > .canvas")) continue;
    plot.destroy();
    sizes.unobserve(box);
    drawn.delete(box);
  }
  for (const box of document.querySelectorAll("[data-chart] > .canvas")) {
    sizes.observe(box);
    draw(box);
  }
}

document.addEventListener("keydown", (event) => {
  const plot = drawn.get(event.target)?.plot;
  if (!plot || event.altKey || event.ctrlKey || event.metaKey) return;
  const last = plot.data[0].length - 1;
  const index = plot.cursor.idx ?? last;
  const wanted = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: last }[event.key];
  if (wanted === undefined) return;
  event.preventDefault();
  plot.root.querySelector(".u-legend").setAttribute("aria-live", "polite");
  point(plot, wanted);
});
document.addEventListener("focusout", ({ target }) => drawn.get(target)?.plot.setCursor({ left: -10, top: -10 }));
document.addEventListener("ratoon:refreshed", drawAll);
dark.addEventListener("change", drawAll);
drawAll();
