// A plan under a load: its latencies, the front of deployments, its rivals and its engines.

const POOLS = report.disaggregated
  ? [
      ["prefill", "prefill_"],
      ["decoding", ""],
    ]
  : [["server", ""]];

function loadFigures() {
  const { prediction } = report;
  const figures = [
    [count(prediction.requests_per_s), "requests a second"],
    [seconds(prediction.first_token_s), "to the first token, on average"],
    [seconds(prediction.token_s), "for each later token"],
    [count(prediction.tokens_per_s), `tokens a second, on ${prediction.devices} devices`],
  ];
  return html(
    "div",
    { class: "figures" },
    figures.map(([value, label]) => html("div", {}, html("b", {}, value), label)),
  );
}

function latencyTable() {
  const { prediction, percentile } = report;
  const places = [
    ["mean", ""],
    ["median", "_median"],
    ...(percentile && percentile !== 99 ? [[`p${percentile}`, "_percentile"]] : []),
    ["p99", "_p99"],
  ];
  const cells = (key) => [seconds(prediction[key]), prediction.ranges[key].map(seconds).join(" to ")];
  return table(
    ["<", "first token (TTFT)", "range", "later ones (TPOT)", "range"],
    places.map(([name, key]) => [name, ...cells(`first_token${key}_s`), ...cells(`token${key}_s`)]),
  );
}

function loadWarning() {
  const warning = (text) => html("p", { class: "warning" }, text);
  if (!report.prediction.fits) return warning("The longest request does not fit in memory.");
  if (report.prediction.overloaded) return warning("It is overloaded: its queue grows without end.");
  if (!report.keeps_limits) return warning("It misses its limits.");
  return report.prediction.near_limit ? warning("It is near the memory limit.") : null;
}

function frontChart() {
  const points = [...report.front, ...(report.prediction.fits ? [report] : [])];
  const axis = (key, title) => ({
    from: 0,
    to: 1.06 * largest(points.map((each) => each[key])),
    format: count,
    title,
  });
  const { node, x, y } = chart(
    380,
    axis("user_tokens_per_s", "tokens a second for a user"),
    axis("device_tokens_per_s", "tokens a second for a GPU"),
  );
  const place = (each) => [x(each.user_tokens_per_s), y(each.device_tokens_per_s)];
  const mark = (each, radius, fill) => {
    const [cx, cy] = place(each);
    const users = each.users ? `, ${each.users} users` : "";
    const title = `${each.description}${users}: first token after ${seconds(each.prediction.first_token_s)}`;
    return svg("circle", { cx, cy, r: radius, fill }, svg("title", {}, title));
  };
  const parts = [];
  for (const [isApart, label, name] of [
    [false, "aggregated", "orange"],
    [true, "separate pools", "green"],
  ]) {
    const own = report.front.filter((each) => each.disaggregated === isApart);
    if (own.length === 0) continue;
    const line = { fill: "none", stroke: colour(name), "stroke-width": 2 };
    node.append(
      svg("polyline", { points: own.map(place).join(" "), ...line }),
      ...own.map((each) => mark(each, 5, colour(name))),
    );
    parts.push({ label, colour: colour(name) });
  }
  if (report.token_limit_s) {
    const at = x(1 / report.token_limit_s);
    const dashes = { stroke: colour("red"), "stroke-dasharray": "5 4" };
    node.append(
      svg("line", { x1: at, x2: at, y1: 24, y2: y(0), ...dashes }),
      svg("text", { x: at + 6, y: 36 }, "limit on TPOT"),
    );
  }
  if (report.prediction.fits) {
    node.append(mark(report, 8, colour("blue")));
    parts.push({ label: "this plan", colour: colour("blue") });
  }
  return [node, legend(parts)];
}

function deploymentTable(rows, firstTitle, firstCell) {
  return table(
    [firstTitle, "<servers", "GPUs", "requests/s", "TTFT", "TPOT", "tokens/s", "per GPU"],
    rows.map((each, index) => [
      firstCell(each, index),
      html("code", {}, each.description),
      each.prediction.devices,
      count(each.prediction.requests_per_s),
      seconds(each.prediction.first_token_s),
      seconds(each.prediction.token_s),
      count(each.prediction.tokens_per_s),
      count(each.device_tokens_per_s),
    ]),
    (row) => rows[row].chosen,
  );
}

function engineParts([name, prefix]) {
  const memory = report.prediction[`${prefix}memory`];
  const stats = report.prediction[`${prefix}scheduler`];
  const parts = [
    ["weights", memory.weight_bytes],
    ["KV cache", Math.max(0, memory.cache_bytes)],
    ["activations", memory.activation_bytes],
    ["CUDA graphs", memory.graph_bytes],
    ["context and libraries", memory.other_bytes],
  ].map(([label, value], index) => ({
    label: `${label} ${bytes(value)}`,
    value,
    colour: paletteColour(index),
  }));
  const settings = Object.entries(report[`${prefix}settings`]).map((pair) => pair.join("="));
  const use = stats
    ? ` At the peak, ${percent(stats.peak_cache_share)} of it is used. ${count(stats.mean_sequences)} ` +
      `sequences run on average, and it is busy ${percent(stats.busy_share)} of the time.`
    : "";
  return [
    html("h3", {}, `A ${name === "server" ? name : `${name} server`}, on ${bytes(memory.device_bytes)} a device`),
    stack(parts, memory.device_bytes),
    legend(parts),
    remark(`\`${settings.join(" ")}\`. The cache holds ${count(memory.cache_tokens)} tokens.${use}`),
  ];
}

document.title = `${report.title} · tp-plan`;
document.querySelector("main").append(html("h1", {}, report.title), remark(report.job.trim()));
section(
  "recommendation",
  report.candidates[0]?.chosen && report.keeps_limits ? "Recommendation" : "The plan",
  html("div", { class: "layout" }, report.description),
  loadWarning(),
  report.prediction.fits ? [loadFigures(), html("p", {}, report.verdict), latencyTable()] : [],
);
if (report.front.length > 0) {
  section(
    "front",
    "A user's speed against a GPU's throughput",
    remark("The best deployment for each speed, in closed loops and without the limits."),
    frontChart(),
    deploymentTable(report.front, "users", (each) => each.users.toLocaleString("en")),
  );
}
section(
  "candidates",
  "Candidates",
  remark(`The best deployments for the same question, with their mean times. ${report.ways ?? ""}`),
  deploymentTable(report.candidates, "", (_, index) => index + 1),
);
section("engines", "Engines", POOLS.flatMap(engineParts));
