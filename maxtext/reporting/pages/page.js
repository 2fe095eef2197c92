"use strict";
// Draws the charts, and works the buttons. Users' text only ever goes into text nodes.

const TOP = 12, BOTTOM = 178, RIGHT_MARGIN = 12;  // Of the plotted area, in pixels.
const SCREEN_MARGIN = 8;
const SVG = "http://www.w3.org/2000/svg";

const data = JSON.parse(document.getElementById("data")?.textContent ?? '{"runs": [], "charts": []}');
const picked = new Set();  // The runs that the legend has brought forward, by index.

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(tag === "svg" ? SVG : parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const whole = (step) => step.toLocaleString("en");
const style = (run) => `c${run % 8} d${Math.floor(run / 8)}`;
const isFaded = (run) => picked.size > 0 && !picked.has(run);

// An axis that reaches 10k has its thousands written so too.
function short(value, axis) {
  const size = Math.abs(value), digits = (x) => +x.toPrecision(8);
  if (size >= 1e12 || (size && size < 1e-3)) return digits(value).toExponential();
  for (const [unit, from] of [["B", 1e9], ["M", 1e6], ["k", 1e3]]) {
    if (size >= from && Math.max(...axis.map(Math.abs)) >= 1e4) return digits(value / from) + unit;
  }
  return String(digits(value));
}

// The multiples of `gap` from low to high.
function multiples(low, high, gap) {
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

// About `count` round numbers from low to high.
function ticks(low, high, count, leastGap = 0) {
  const rough = Math.max((high - low) / count, leastGap), power = 10 ** Math.floor(Math.log10(rough));
  return multiples(low, high, power * [1, 2, 5, 10].find((n) => n * power >= rough * 0.85));
}

// The roundest numbers from 10 ** low to 10 ** high that leave no third of a log axis without one.
function logTicks(low, high) {
  const span = high - low, decades = multiples(Math.floor(low), high, 1);
  const times = (digits) => decades.flatMap((power) => digits.map((digit) => digit * 10 ** power));
  const isInside = (value) => low <= Math.log10(value) && Math.log10(value) <= high;
  const isSpread = (values) => {
    const places = [low, ...values.map(Math.log10), high];
    return places.slice(1).every((place, i) => place - places[i] < span / 3);
  };
  const choices = [
    multiples(low, high, Math.ceil(span / 6)).map((power) => 10 ** power),
    ...[[1, 3], [1, 2, 5], [1, 1.5, 2, 3, 5, 7]].map(times),
    ...[5, 10].map((count) => ticks(10 ** low, 10 ** high, count)),
  ].map((values) => values.filter(isInside));
  return choices.find(isSpread) ?? choices.at(-1);
}

function verticalScale(values, isLog, fromZero) {
  const warp = isLog ? Math.log10 : (x) => x;
  const warped = values.map(warp).filter(Number.isFinite);
  if (!warped.length || (fromZero && !isLog)) warped.push(0);
  const least = Math.min(...warped), most = Math.max(...warped);
  const room = (most - least || Math.abs(most) || 1) * 0.05;
  const low = least === 0 && !isLog ? 0 : least - room, high = most + room;
  const y = (value) => BOTTOM - Math.max(0, (warp(value) - low) / (high - low) || 0) * (BOTTOM - TOP);
  return { y, marks: isLog ? logTicks(low, high) : ticks(low, high, 6) };
}

// Draws the labels and rules, as wide as the labels need. Returns the scale of steps.
function drawAxes(svg, marks, y, lastStep, labelsAt) {
  const width = svg.getBoundingClientRect().width, right = width - RIGHT_MARGIN;
  const labels = marks.map((value) => add(svg, "text", { class: "y", y: y(value) + 4, "text-anchor": "end" }, short(value, marks)));
  const left = Math.ceil(Math.max(41, ...labels.map((label) => label.getComputedTextLength() + 1))) + 7;
  for (const label of labels) label.setAttribute("x", left - 7);
  for (const at of [...marks.map(y), BOTTOM]) add(svg, "line", { class: "rule", x1: left, x2: right, y1: at, y2: at });
  const x = (step) => left + ((step - firstStep) / (lastStep - firstStep)) * (right - left);
  const steps = ticks(0, lastStep, (right - left) / 58, 1);
  for (const step of steps) {
    const label = add(svg, "text", { class: "x", y: labelsAt, "text-anchor": "middle" }, step ? short(step, steps) : "step 0");
    label.setAttribute("x", Math.min(x(step), width - label.getComputedTextLength() / 2 - 1));
  }
  return x;
}

// Draws a run's restarts, and its checkpoints in a lane of their own under the axis.
function drawMarks(group, run, x, laneAt, size) {
  for (const at of run.restarts.map(x)) add(group, "line", { class: "restart", x1: at, x2: at, y1: TOP, y2: BOTTOM });
  for (const [kind, steps] of [["missing", run.missing], ["checkpoint", run.checkpoints]]) {
    for (const step of steps) {
      const mark = add(group, "path", { class: kind, "data-step": step, d: `M${x(step)},${laneAt}l4,${size}h-8z` });
      add(mark, "title", {}, `${run.name}: ${kind === "missing" ? "no checkpoint is kept" : "checkpoint"} of step ${whole(step)}`);
    }
  }
}

function drawLine(group, line, x, y) {
  const points = (ys) => ys.map((value, i) => `${x(line.x[i]).toFixed(1)},${y(value).toFixed(1)}`);
  if (line.low) {
    add(group, "polygon", { class: "band", points: [...points(line.high), ...points(line.low).reverse()].join(" ") });
  }
  add(group, "polyline", { class: "curve", points: points(line.y).join(" ") });
  if (line.x.length <= (data.runs.length > 8 ? 1 : 40)) {  // Among many runs, points would hide the dashes.
    line.x.forEach((step, i) => add(group, "circle", { class: "point", cx: x(step), cy: y(line.y[i]), r: 2.5 }));
  }
}

function draw(figure, chart, lastStep) {
  const svg = figure.querySelector(".plot"), { lines } = chart;
  const isLog = figure.querySelector("button").getAttribute("aria-pressed") === "true";
  const values = lines.flatMap((line) => [...(line.low ?? line.y), ...(line.high ?? [])]);
  const { y, marks } = verticalScale(values, isLog, chart.fromZero);
  const saving = lines.filter(({ run }) => data.runs[run].checkpoints.length + data.runs[run].missing.length);
  const lane = saving.length > 4 ? 6 : 9, labelsAt = BOTTOM + lane * saving.length + 17;

  svg.replaceChildren();
  svg.style.height = `${labelsAt + 8}px`;
  const x = drawAxes(svg, marks, y, lastStep, labelsAt);
  for (const line of lines) {
    const group = add(svg, "g", { class: `${style(line.run)} ${isFaded(line.run) ? "faded" : ""}` });
    drawMarks(group, data.runs[line.run], x, BOTTOM + 2 + lane * saving.indexOf(line), lane - 1.5);
    drawLine(group, line, x, y);
  }
  const shown = lines.filter((line) => !isFaded(line.run));
  follow(figure, shown.length ? shown : lines, x, y);
}

function nearest(values, to) {
  const gaps = values.map((value) => Math.abs(value - to));
  return gaps.indexOf(Math.min(...gaps));
}

function describe(line, i) {
  const [from, to] = line.low ? [line.from[i], line.to[i]] : [line.x[i], line.x[i]];
  const saved = data.runs[line.run].checkpoints.filter((step) => from <= step && step <= to);
  if (!line.low) return `${line.y[i]} at step ${whole(from)}${saved.length ? ", checkpoint" : ""}`;
  return `${line.y[i]} over steps ${whole(from)} to ${whole(to)}, from ${line.low[i]} to ${line.high[i]}, ` +
    `at step ${whole(line.x[i])}${saved.length ? `; checkpoint at ${whole(saved.at(-1))}` : ""}`;
}

// Lists the points from the highest down. Those farthest from `height` give way if the screen is too short.
function fillTip(tip, points, height) {
  tip.replaceChildren();
  tip.hidden = false;
  const rows = points.toSorted((a, b) => a.y - b.y).map((point) => {
    const row = add(tip, "div"), run = point.line.run;
    add(add(row, "svg", { class: `swatch ${style(run)}` }), "line", { x2: 26, y1: 5, y2: 5 });
    add(row, "span", {}, (data.runs.length > 1 ? `${data.runs[run].name}: ` : "") + describe(point.line, point.i));
    return { row, distance: Math.abs(point.y - height) };
  });
  rows.sort((a, b) => a.distance - b.distance);
  const more = add(tip, "small");
  while (rows.length > 1 && tip.offsetHeight > innerHeight - 2 * SCREEN_MARGIN) {
    rows.pop().row.remove();
    more.textContent = `and ${points.length - rows.length} more: pick them in the legend`;
  }
}

// Puts the tip on the side of its chart that is away from the cursor, and all of it on the screen.
function placeTip(tip, figure, cursorIsLeft) {
  const box = figure.getBoundingClientRect(), plot = figure.querySelector(".plot").getBoundingClientRect();
  const top = clamp(plot.top + TOP, SCREEN_MARGIN, innerHeight - tip.offsetHeight - SCREEN_MARGIN);
  tip.style.cssText = `top: ${top - box.top}px; ${cursorIsLeft ? "right" : "left"}: 8px`;
}

// Shows the values at the step nearest to the pointer. The keyboard goes through the steps too.
function follow(figure, lines, x, y) {
  const svg = figure.querySelector(".plot"), tip = figure.querySelector(".tip"), cursor = add(svg, "g");
  const steps = [...new Set(lines.flatMap((line) => line.x))].sort((a, b) => a - b);
  let index = -1;
  function show(to, height = TOP) {
    index = clamp(to, 0, steps.length - 1);
    const at = x(steps[index]);
    const points = lines.map((line) => {
      const i = nearest(line.x, steps[index]);
      return { line, i, y: y(line.y[i]) };
    });
    cursor.replaceChildren();
    add(cursor, "line", { class: "cursor", x1: at, x2: at, y1: TOP, y2: BOTTOM });
    for (const point of points) {
      add(cursor, "circle", { class: `point ${style(point.line.run)}`, cx: x(point.line.x[point.i]), cy: point.y, r: 4 });
    }
    fillTip(tip, points, height);
    placeTip(tip, figure, at < svg.clientWidth / 2);
  }
  svg.onpointermove = svg.onpointerdown = (event) => {
    const box = svg.getBoundingClientRect();
    show(nearest(steps.map(x), event.clientX - box.left), event.clientY - box.top);
  };
  svg.onkeydown = (event) => {
    const page = Math.ceil(steps.length / 10);
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity };
    if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    show(index + moves[event.key]);
  };
  svg.onpointerleave = svg.onblur = (event) => {
    if (event.pointerType === "touch") return;
    cursor.replaceChildren();
    tip.hidden = true;
  };
  tip.hidden = true;
}

function toggle(button) {
  const isPressed = button.getAttribute("aria-pressed") !== "true";
  button.setAttribute("aria-pressed", isPressed);
  return isPressed;
}

// An evaluation before training has step -1.
const firstStep = Math.min(0, ...data.charts.flatMap((chart) => chart.lines.map((line) => (line.from ?? line.x)[0])));
const lastStep = Math.max(
  1,
  ...data.charts.flatMap((chart) => chart.lines.map((line) => (line.to ?? line.x).at(-1))),
  ...data.runs.flatMap((run) => [...run.checkpoints, ...run.missing, ...run.restarts]),
);
const redraws = [...document.querySelectorAll(".chart")].map((figure, index) => {
  let width;
  function redraw() {
    width = figure.clientWidth;
    draw(figure, data.charts[index], lastStep);
  }
  redraw();
  new ResizeObserver(() => figure.clientWidth !== width && redraw()).observe(figure);
  figure.querySelector("button").onclick = (event) => {
    toggle(event.currentTarget);
    redraw();
  };
  return redraw;
});

document.querySelectorAll(".pick").forEach((button, run) => {
  button.onclick = () => {
    if (toggle(button)) picked.add(run);
    else picked.delete(run);
    for (const redraw of redraws) redraw();
  };
});

for (const button of document.querySelectorAll(".copy")) {
  button.onclick = () => {
    const text = button.previousElementSibling;
    getSelection().selectAllChildren(text);  // Where there is no clipboard, Ctrl-C then does it.
    navigator.clipboard?.writeText(text.textContent).then(() => (button.textContent = "Copied"), () => {});
  };
}

function openLinked() {
  const target = document.getElementById(location.hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
}
addEventListener("hashchange", openLinked);
openLinked();
