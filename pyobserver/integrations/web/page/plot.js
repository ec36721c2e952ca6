// The plot of tokens/s: up to two minutes while events come, else all that is held.

const LIVE_WINDOW_S = 120;
const MAX_POINTS = 240;

function svg(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(text);
  return node;
}

const isLive = () => Date.now() - state.latest < LIVE_WINDOW_S * 1000;

function plotSpan() {
  const now = Math.floor(Math.max(Date.now(), state.latest) / 1000);
  let [first, last] = [Infinity, -Infinity];
  for (const second of state.tokensBySecond.keys()) {
    [first, last] = [Math.min(first, second), Math.max(last, second)];
  }
  if (state.tokensBySecond.size && !isLive()) return [first - 1, last + 2];
  return [Math.min(Math.max(first - 1, now - LIVE_WINDOW_S), now - 20), now];
}

function ratesOver(from, to) {
  const step = Math.ceil((to - from) / MAX_POINTS);
  const rates = new Array(Math.ceil((to - from) / step)).fill(0);
  for (const [second, count] of state.tokensBySecond) {
    if (second >= from && second < to) rates[Math.floor((second - from) / step)] += count / step;
  }
  return rates;
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((factor) => unit * factor >= value);
}

function drawPlot() {
  const plot = byId("plot");
  const [from, to] = plotSpan();
  const rates = ratesOver(from, to);
  const peak = Math.max(...rates);
  const top = roundUp(Math.max(peak, 2));
  const [left, right, ceiling, floor] = [34, plot.clientWidth, 8, plot.clientHeight - 18];
  const x = (share) => left + (right - left) * share;
  const y = (rate) => floor - ((floor - ceiling) * rate) / top;
  const points = rates.map((rate, i) => `${x(i / (rates.length - 1)).toFixed(1)},${y(rate).toFixed(1)}`);
  const label = to - from > 86_400 || Date.now() / 1000 - to > 86_400 ? calendar : clock;
  const ticks = right > 520 ? [[0, "start"], [0.5, "middle"], [1, "end"]] : [[0, "start"], [1, "end"]];
  plot.replaceChildren(
    ...[0, top / 2, top].flatMap((rate) => [
      svg("line", { x1: left, x2: right, y1: y(rate), y2: y(rate) }),
      svg("text", { x: left - 6, y: y(rate) + 3.5, "text-anchor": "end" }, compact(rate)),
    ]),
    ...ticks.map(([share, anchor]) =>
      svg("text", { x: x(share), y: floor + 14, "text-anchor": anchor }, label((from + (to - from) * share) * 1000))),
    svg("polygon", { class: "area", points: [`${left},${floor}`, ...points, `${right},${floor}`].join(" ") }),
    svg("polyline", { class: "curve", points: points.join(" ") }),
  );
  setText(byId("rate"), dotted(isLive() && `${compact(rates.at(-1))} now`, `${compact(peak)} peak`));
}
