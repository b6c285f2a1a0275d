// Draws figures over time as SVG. Text only ever enters the page as text nodes.

const MARGIN = { left: 54, right: 6, top: 12, bottom: 20 };
const TIME_STEPS_S = [15, 30, 60, 120, 300, 600, 900, 1800];

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const whole = new Intl.NumberFormat("en").format;
const percent = (share) => `${Math.floor(1000 * share + 1e-6) / 10}%`; // It rounds down, or a miss could read 90%.
const duration = (ms) => (ms < 999.5 ? `${+ms.toPrecision(3)} ms` : `${+(ms / 1000).toPrecision(3)} s`);
const timeOfDay = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" }).format;
const clock = (time) => timeOfDay(time * 1000);

// The smallest step of 1, 2 or 5 times a power of ten that is no less than `minimum`.
function roundStep(minimum) {
  const power = 10 ** Math.floor(Math.log10(minimum));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= minimum);
}

// A chart has a `title`, a `note`, a `format` for values and `series` of { name, style, value(sample) }, where a value
// may be null. Optional are `stacked`, a `target`, a fixed `top`, the `minStep` of the axis and `marks` in time.
class Chart {
  constructor(chart) {
    this.chart = chart;
    this.legend = html("div", { class: "legend" });
    this.plot = svg("svg", { role: "img", "aria-label": chart.title });
    const caption = html("figcaption", {}, html("h2", {}, chart.title), html("p", { class: "note" }, chart.note));
    this.element = html("figure", { class: "card" }, caption, this.legend, this.plot);
    this.cursor = svg("line", { class: "cursor", y1: MARGIN.top });
  }

  draw(samples, start, end, breakS) {
    const { series, stacked, target, format, marks, minStep = 1 } = this.chart;
    const { width, height } = this.plot.getBoundingClientRect();
    const right = width - MARGIN.right;
    const bottom = height - MARGIN.bottom;
    const rows = samples.map((sample) => {
      let sum = 0;
      return series.map(({ value }) => (stacked ? (sum += value(sample)) : (value(sample) ?? null)));
    });
    const highest = this.chart.top ?? Math.max(1.15 * (target ?? 0), minStep, ...rows.flat());
    const step = this.chart.top ? highest / 4 : Math.max(minStep, roundStep(highest / 4));
    const top = Math.ceil(highest / step) * step;
    const x = (time) => +(MARGIN.left + ((right - MARGIN.left) * (time - start)) / (end - start)).toFixed(1);
    const y = (value) => +(bottom - ((bottom - MARGIN.top) * value) / top).toFixed(1);
    const across = (value, style) => svg("line", { class: style, x1: x(start), x2: right, y1: y(value), y2: y(value) });

    const parts = [];
    for (let value = 0; value < top + step / 2; value += step) {
      const place = { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" };
      parts.push(across(value, "grid"), svg("text", place, value ? format(value) : "0"));
    }
    const stepS = TIME_STEPS_S.find((stepS) => x(start + stepS) - x(start) > 75) ?? TIME_STEPS_S.at(-1);
    for (let time = Math.ceil(start / stepS) * stepS; x(time) < right - 20; time += stepS) {
      const label = clock(time).slice(0, stepS < 60 ? 8 : 5);
      parts.push(svg("text", { x: x(time), y: height - 4, "text-anchor": "middle" }, label));
    }
    series.forEach(({ style }, column) => {
      const paths = runs(samples, (index) => rows[index][column] !== null, breakS).map((run) => {
        const edge = (at) => run.map((index) => `${x(samples[index].time)},${y(rows[index][at] ?? 0)}`);
        // A line ends in a stroke of no length, so that a lone sample shows as a dot.
        return `M${edge(column).join("L")}${stacked ? `L${edge(column - 1).reverse().join("L")}Z` : "h0"}`;
      });
      parts.push(svg("path", { class: `${stacked ? "area" : "line"} ${style}`, d: paths.join("") }));
    });
    if (target) parts.push(across(target, "line target"));
    for (const { time, message } of marks?.().filter((mark) => mark.time >= start && mark.time <= end) ?? []) {
      const title = svg("title", {}, `${clock(time)} ${message}`);
      parts.push(svg("path", { class: "decision", d: `M${x(time)},${MARGIN.top - 2}l-5,-9h10Z` }, title));
    }
    this.cursor.setAttribute("y2", bottom);
    this.plot.replaceChildren(...parts, this.cursor);
    this.x = x;
    this.timeAt = (offsetX) => start + ((end - start) * (offsetX - MARGIN.left)) / (right - MARGIN.left);
  }

  // The legend gives the values of one sample: the latest, or the one that is pointed at.
  show(sample, isPointed) {
    const { series, target, format, exact = format } = this.chart;
    const key = (style, name, value) =>
      html("span", { class: `key ${style}` }, `${name} `, html("b", {}, value == null ? "–" : exact(value)));
    const keys = series.map(({ name, style, value }) => key(style, name, value(sample)));
    if (target) keys.push(key("target", "target", target));
    this.legend.replaceChildren(...keys, html("time", {}, isPointed ? clock(sample.time) : ""));
    const x = this.x(sample.time);
    fill(this.cursor, { x1: x, x2: x, visibility: isPointed ? "visible" : "hidden" }, []);
  }
}

// The indexes of the samples that have a value, split wherever one has none or the router took none.
function runs(samples, hasValue, breakS) {
  const found = [];
  samples.forEach((sample, index) => {
    if (!hasValue(index)) return;
    if (!index || !hasValue(index - 1) || sample.time - samples[index - 1].time > breakS) found.push([]);
    found.at(-1).push(index);
  });
  return found;
}

