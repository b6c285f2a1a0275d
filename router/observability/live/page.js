// Polls the router for what is new, and shows it. The router serves this file and charts.js as one module.

const ROLES = ["prefill", "decode", "mixed"];
const FAULTS = ["unreachable", "stalled", "isolated", "incompatible"];
const ATTAINMENT = 0.9;
const NODES_PER_PAGE = 50;
const TIMEOUT_MS = 10_000;

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
const total = (sample, field) => ROLES.reduce((sum, role) => sum + sample.pools[role][field], 0);
const byRole = (value) =>
  ROLES.map((role) => ({ name: role, style: role, value: (sample) => value(sample.pools[role]) }));
const current = (node) => node.spans.at(-1)[1];
const styleOf = (label) => (FAULTS.includes(label) ? "fault" : [...ROLES, "gone"].includes(label) ? label : "unready");
const compareNames = new Intl.Collator("en", { numeric: true }).compare;
const byName = (a, b) => compareNames(a.place, b.place) || compareNames(a.id, b.id);

const ORDERS = {
  name: byName,
  role: (a, b) => ROLES.indexOf(current(a)) - ROLES.indexOf(current(b)),
  changed: (a, b) => b.spans.at(-1)[0] - a.spans.at(-1)[0],
  load: (a, b) => b.running + b.waiting - a.running - a.waiting,
  kv: (a, b) => b.kv_share - a.kv_share,
};

let state = null; // the router's last answer, with the samples and spans of the earlier ones joined on
let charts = [];
let pointed = null; // the chart under the pointer, and where
let page = 0;
let turn = 0; // counts the calls of `follow`, so that only the latest goes on

function describeCharts({ slo, window_s }) {
  const percentiles = (field) => [
    { name: "median", style: "minor", value: (sample) => sample.latency[field]?.[0] },
    { name: "p90", style: "main", value: (sample) => sample.latency[field]?.[1] },
  ];
  const counts = { format: compact, exact: (value) => whole(Math.round(value)) };
  const requests = `requests to this router, over ${window_s} s`;
  return [
    {
      title: "Nodes by role",
      note: "▼ marks a decision of the planner",
      series: [
        ...byRole((pool) => pool.ready),
        { name: "not ready", style: "unready", value: (sample) => sample.unready },
      ],
      stacked: true,
      marks: () => state.decisions,
      ...counts,
    },
    {
      title: "Time to first token",
      note: `Of ${requests}`,
      series: percentiles("ttft_ms"),
      target: slo.ttft_ms,
      format: duration,
    },
    {
      title: "Gap between tokens",
      note: `Each request’s own p99, over ${window_s} s`,
      series: percentiles("gap_ms"),
      target: slo.itl_ms,
      format: duration,
    },
    slo.ttft_ms && {
      title: "Requests within the SLO",
      note: `Over ${window_s} s; one that fails is a miss`,
      series: [{ name: "both targets met", style: "main", value: (sample) => sample.latency.attainment }],
      target: ATTAINMENT,
      top: 1,
      format: percent,
    },
    {
      title: "Sequences",
      note: "On all nodes",
      series: [
        { name: "running", style: "main", value: (sample) => total(sample, "running") },
        { name: "waiting", style: "waiting", value: (sample) => total(sample, "waiting") },
      ],
      ...counts,
    },
    {
      title: "Prompt tokens a second",
      note: "By the role of the node that computed them",
      series: byRole((pool) => pool.prompt_tokens_per_s),
      stacked: true,
      ...counts,
    },
    {
      title: "KV in use",
      note: "Held by requests and loans; idle cache does not count",
      series: byRole((pool) => (pool.kv_blocks ? pool.kv_blocks_in_use / pool.kv_blocks : null)),
      minStep: 0.01,
      format: percent,
    },
  ].filter(Boolean);
}

// Joins the router's answer, which has only what is new, to the state so far.
function take(answer) {
  if (!state) {
    charts = describeCharts(answer).map((chart) => new Chart(chart));
    for (const chart of charts) {
      chart.plot.onpointermove = ({ clientX }) => point({ chart, x: clientX - chart.plot.getBoundingClientRect().x });
      chart.plot.onpointerleave = () => point(null);
    }
    byId("charts").replaceChildren(...charts.map((chart) => chart.element));
  }
  const oldest = answer.time - answer.kept_s;
  const earlier = new Map(state?.nodes.map((node) => [node.id, node.spans]));
  for (const node of answer.nodes) {
    const spans = [...(earlier.get(node.id) ?? []), ...node.spans];
    node.spans = spans.filter((_, index) => (spans[index + 1]?.[0] ?? Infinity) > oldest);
  }
  answer.samples = [...(state?.samples ?? []), ...answer.samples].filter((sample) => sample.time > oldest);
  state = answer;
}

// The chosen range, or less while the router has been up for less.
function rangeStart() {
  return Math.max(state.time - byId("range").value, Math.min(state.samples[0].time, state.time - 60));
}

function draw() {
  if (!state?.samples.length) return;
  const start = rangeStart();
  const samples = state.samples.filter((sample) => sample.time >= start);
  const present = state.nodes.filter((node) => current(node) !== "gone");
  const simulated = present.filter((node) => node.simulated).length;
  byId("models").textContent = state.models.join(", ");
  byId("simulated").hidden = !simulated;
  byId("simulated").textContent = `simulated: ${whole(simulated)} of ${whole(present.length)} nodes run no model`;
  drawTiles(samples.at(-1));
  for (const chart of charts) chart.draw(samples, start, state.time, 5 * state.interval_s);
  point(pointed);
  const idle = state.slo.ttft_ms ? "None yet." : "The planner is off. --slo-ttft-ms and --slo-itl-ms turn it on.";
  drawLog(byId("decisions"), state.decisions, idle);
  drawLog(byId("events"), state.events, "None yet.");
  drawNodes();
}

function point(where) {
  pointed = where;
  if (!state?.samples.length) return;
  const time = where ? Math.max(where.chart.timeAt(where.x), rangeStart()) : Infinity;
  const sample = state.samples.find((sample) => sample.time >= time) ?? state.samples.at(-1);
  for (const chart of charts) chart.show(sample, Boolean(where));
}

function drawTiles(sample) {
  const { latency, pools } = sample;
  const tile = (name, value, note, style = "") =>
    html("div", { class: "card" }, html("dt", {}, name), html("dd", { class: style }, value), html("dd", {}, note));
  const against = (name, percentiles, target) => {
    const style = !percentiles || !target ? "" : percentiles[1] <= target ? "good" : "bad";
    const note = target ? `${style === "bad" ? "over the " : ""}target ${duration(target)}` : "no target set";
    return tile(name, percentiles ? duration(percentiles[1]) : "–", note, style);
  };
  const roles = ROLES.filter((role) => pools[role].ready).map((role) => `${whole(pools[role].ready)} ${role}`);
  if (sample.unready) roles.push(`${whole(sample.unready)} not ready`);
  const met = latency.attainment;
  const blocks = total(sample, "kv_blocks");
  byId("tiles").replaceChildren(
    tile("Nodes ready", whole(total(sample, "ready")), roles.join(", ")),
    tile(
      "Within the SLO",
      met === null ? "–" : percent(met),
      !state.slo.ttft_ms ? "no SLO set" : met === null ? "no recent request" : `of the last ${whole(latency.ended)}`,
      met === null ? "" : met >= ATTAINMENT ? "good" : "bad",
    ),
    against("First token, p90", latency.ttft_ms, state.slo.ttft_ms),
    against("Gap, p90", latency.gap_ms, state.slo.itl_ms),
    tile("Running", whole(total(sample, "running")), `${whole(total(sample, "waiting"))} waiting`),
    tile("KV in use", blocks ? percent(total(sample, "kv_blocks_in_use") / blocks) : "–", `of ${whole(blocks)} blocks`),
  );
}

function drawLog(list, events, whenEmpty) {
  // Redrawing would drop the selection of someone who is copying a line.
  const content = JSON.stringify([events, whenEmpty]);
  if (list.content === content) return;
  list.content = content;
  const items = events.toReversed().map(({ time, kind, message, figures }) => {
    const stamp = html("time", { title: new Date(time * 1000).toString() }, clock(time));
    const words = html("div", { class: ["death", "fallback"].includes(kind) ? "bad" : "" }, message);
    const pair = ([name, value]) => html("span", {}, `${name} `, html("b", {}, compact(value)));
    const pairs = Object.entries(figures).map(pair);
    if (pairs.length) words.append(html("p", { class: "note figures" }, ...pairs));
    return html("li", {}, stamp, words);
  });
  list.replaceChildren(...(items.length ? items : [html("li", { class: "note" }, whenEmpty)]));
}

function drawNodes() {
  const start = rangeStart();
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const isGone = (node) => current(node) === "gone";
  const order = ORDERS[byId("order").value];
  const nodes = state.nodes
    .filter((node) => !isGone(node) || node.spans.at(-1)[0] > start)
    .filter((node) => words.every((word) => `${node.id} ${node.place} ${current(node)}`.toLowerCase().includes(word)))
    .sort((a, b) => isGone(a) - isGone(b) || order(a, b) || byName(a, b));
  const pages = Math.max(1, Math.ceil(nodes.length / NODES_PER_PAGE));
  page = Math.min(page, pages - 1);
  const first = page * NODES_PER_PAGE;
  const shown = nodes.slice(first, first + NODES_PER_PAGE);
  const part = `${whole(first + 1)}–${whole(first + shown.length)} of `;
  byId("shown").textContent = `${pages > 1 ? part : ""}${whole(nodes.length)} node${nodes.length === 1 ? "" : "s"}`;
  byId("span").replaceChildren(html("span", {}, clock(start)), html("span", {}, clock(state.time)));
  Object.assign(byId("previous"), { hidden: pages === 1, disabled: page === 0 });
  Object.assign(byId("next"), { hidden: pages === 1, disabled: page === pages - 1 });
  // The rows stand still while someone is selecting a name in them.
  if (getSelection().isCollapsed || !byId("nodes").contains(getSelection().anchorNode)) {
    byId("nodes").replaceChildren(...shown.map((node) => nodeRow(node, start)));
  }
}

function nodeRow(node, start) {
  const end = state.time + state.interval_s;
  const spans = node.spans.flatMap(([time, label], index) => {
    const from = Math.max(time, start);
    const to = node.spans[index + 1]?.[0] ?? end;
    const box = { class: `area ${styleOf(label)}`, x: from - start, width: to - from, height: 1 };
    return to > from ? [svg("rect", box, svg("title", {}, `${label} from ${clock(time)}`))] : [];
  });
  const lane = svg("svg", { viewBox: `0 0 ${end - start} 1`, preserveAspectRatio: "none" }, ...spans);
  const number = (text) => html("td", { class: "number" }, text);
  return html(
    "tr",
    {},
    html("td", {}, node.id, node.simulated ? html("span", { class: "badge" }, "simulated") : ""),
    html("td", { title: node.place }, node.place),
    html("td", { class: `key ${styleOf(current(node))}` }, current(node)),
    html("td", { class: "lane" }, lane),
    ...[whole(node.running), whole(node.waiting), percent(node.kv_share)].map(number),
  );
}

function showConnection(text, isLost) {
  Object.assign(byId("connection"), { textContent: text, className: isLost ? "bad" : "" });
  main.classList.toggle("stale", isLost);
}

function askForToken(refusal) {
  sessionStorage.removeItem("secret");
  state = null;
  byId("refusal").textContent = refusal;
  byId("models").textContent = "";
  showConnection("", false);
  main.hidden = byId("range").hidden = byId("simulated").hidden = true;
  byId("login").hidden = false;
  byId("token").focus();
}

async function follow(secret) {
  const mine = ++turn;
  // A header holds bytes, and the router compares those of UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(secret));
  while (mine === turn) {
    try {
      const request = { headers: { Authorization: `Bearer ${bytes}` }, signal: AbortSignal.timeout(TIMEOUT_MS) };
      const response = await fetch(`admin/live?since=${state?.time ?? 0}`, request);
      if (response.status === 401) return askForToken("The router did not accept that token or link.");
      if (!response.ok) throw new Error(`HTTP ${response.status}`);
      const answer = await response.json();
      if (mine !== turn) return;
      if (state && answer.id !== state.id) {
        state = pointed = null; // Another router has answered, and its history is its own.
        continue;
      }
      sessionStorage.setItem("secret", secret);
      byId("login").hidden = true;
      main.hidden = byId("range").hidden = false;
      take(answer);
      draw();
      showConnection("Live", false);
    } catch (error) {
      const age = state ? ` Showing ${clock(state.time)}.` : "";
      showConnection(`No answer from the router (${error.message}); trying again.${age}`, true);
    }
    await new Promise((resume) => setTimeout(resume, 1000 * (state?.interval_s ?? 2)));
    while (document.hidden) {
      await new Promise((resume) => document.addEventListener("visibilitychange", resume, { once: true }));
    }
  }
}

// The key of a link is in its fragment, which browsers send to no one. It is taken out of the address bar at once.
function open() {
  const secret = new URLSearchParams(location.hash.slice(1)).get("key") ?? sessionStorage.getItem("secret");
  history.replaceState(null, "", location.pathname);
  if (secret) follow(secret);
  else askForToken("");
}

function turnTo(number) {
  page = number;
  if (byId("nodes").contains(getSelection().anchorNode)) getSelection().removeAllRanges();
  if (state) drawNodes();
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  follow(byId("token").value.trim());
  byId("token").value = "";
};
byId("filter").oninput = byId("order").onchange = () => turnTo(0);
byId("previous").onclick = () => turnTo(page - 1);
byId("next").onclick = () => turnTo(page + 1);
byId("range").onchange = window.onresize = draw;
window.onhashchange = open;
open();
