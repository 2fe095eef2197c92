"use strict";
// Draws the charts, and works the buttons. Users' text only ever goes into text nodes.

const MARGIN = { left: 48, right: 12, top: 12, bottom: 32 };

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function short(value) {
  const size = Math.abs(value), digits = (x) => +x.toPrecision(5);
  if (size >= 1e12 || (size && size < 1e-3)) return digits(value).toExponential();
  for (const [unit, from] of [["B", 1e9], ["M", 1e6], ["k", 1e3]]) {
    if (size >= from * (unit === "k" ? 10 : 1)) return digits(value / from) + unit;
  }
  return String(digits(value));
}

// Round numbers from low to high.
function ticks(low, high, count, leastGap = 0) {
  const rough = Math.max((high - low) / count, leastGap), power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((n) => n * power >= rough * 0.85);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

function verticalScale(values, isLog, fromZero, height) {
  const warp = isLog ? Math.log10 : (x) => x;
  const warped = values.map(warp).filter(Number.isFinite);
  const least = fromZero && !isLog ? 0 : Math.min(...warped, ...(warped.length ? [] : [0]));
  const most = Math.max(least, ...warped), room = (most - least || Math.abs(most) || 1) * 0.05;
  const low = least === 0 && !isLog ? 0 : least - room, high = most + room;
  let marks = ticks(low, high, 6);
  if (isLog) {
    marks = high - low > 2 ? ticks(low, high, 4, 1).map((x) => 10 ** x) : ticks(10 ** low, 10 ** high, 5);
  }
  const bottom = height - MARGIN.bottom;
  const y = (value) => bottom - Math.max(0, (warp(value) - low) / (high - low) || 0) * (bottom - MARGIN.top);
  return { y, marks, bottom };
}

function draw(figure, runs, lastStep) {
  const svg = figure.querySelector("svg"), metric = figure.dataset.metric;
  const { width, height } = svg.getBoundingClientRect(), right = width - MARGIN.right;
  const lines = runs.map((run, i) => ({ run, colour: `c${i % 8}`, ...run.series[metric] })).filter((l) => l.x);
  const isLog = figure.querySelector("button").getAttribute("aria-pressed") === "true";
  const values = lines.flatMap((line) => [...(line.low ?? line.y), ...(line.high ?? [])]);
  const { y, marks, bottom } = verticalScale(values, isLog, !metric.includes("loss"), height);
  const x = (step) => MARGIN.left + (step / lastStep) * (right - MARGIN.left);
  const points = (line, ys) => ys.map((value, i) => `${x(line.x[i]).toFixed(1)},${y(value).toFixed(1)}`);

  svg.replaceChildren();
  for (const value of marks) {
    add(svg, "line", { class: "rule", x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) });
    add(svg, "text", { x: MARGIN.left - 7, y: y(value) + 4, "text-anchor": "end" }, short(value));
  }
  add(svg, "line", { class: "rule", x1: MARGIN.left, x2: right, y1: bottom, y2: bottom });
  for (const step of ticks(0, lastStep, width / 65, 1)) {
    add(svg, "text", { x: x(step), y: bottom + 23, "text-anchor": "middle" }, step ? short(step) : "step 0");
  }
  for (const line of lines) {
    const group = add(svg, "g", { class: line.colour });
    for (const at of line.run.restarts.map(x)) {
      add(group, "line", { class: "restart", x1: at, x2: at, y1: MARGIN.top, y2: bottom });
    }
    for (const at of line.run.checkpoints.map(x)) {
      add(group, "path", { class: "checkpoint", d: `M${at},${bottom + 2}l3.5,6h-7z` });
    }
    if (line.low) {
      const outline = [...points(line, line.high), ...points(line, line.low).reverse()];
      add(group, "polygon", { class: "band", points: outline.join(" ") });
    }
    add(group, "polyline", { class: "curve", points: points(line, line.y).join(" ") });
    if (line.x.length <= 40) {
      line.x.forEach((step, i) => add(group, "circle", { class: "point", cx: x(step), cy: y(line.y[i]), r: 2.5 }));
    }
  }
  follow(figure, lines, x, y, bottom);
}

function describe(line, i) {
  const n = (step) => step.toLocaleString("en");
  if (!line.low) return `${line.y[i]} at step ${n(line.x[i])}`;
  return `${line.y[i]} over steps ${n(line.from[i])} to ${n(line.to[i])}
    from ${line.low[i]} to ${line.high[i]}, at step ${n(line.x[i])}`;
}

// Shows the values nearest to the pointer. The arrow keys move it too.
function follow(figure, lines, x, y, bottom) {
  const svg = figure.querySelector("svg"), tip = figure.querySelector(".tip"), cursor = add(svg, "g");
  let last = MARGIN.left;
  function show(at) {
    last = Math.max(MARGIN.left, Math.min(at, svg.clientWidth - MARGIN.right));
    cursor.replaceChildren();
    tip.replaceChildren();
    add(cursor, "line", { class: "cursor", x1: last, x2: last, y1: MARGIN.top, y2: bottom });
    for (const line of lines) {
      const gaps = line.x.map((step) => Math.abs(x(step) - last)), i = gaps.indexOf(Math.min(...gaps));
      add(cursor, "circle", { class: `point ${line.colour}`, cx: x(line.x[i]), cy: y(line.y[i]), r: 4 });
      const row = add(tip, "div");
      add(row, "i", { class: `dot ${line.colour}` });
      row.append((lines.length > 1 ? `${line.run.name}: ` : "") + describe(line, i));
    }
    tip.style.cssText = last < svg.clientWidth / 2 ? "right: 12px" : "left: 60px";
    tip.hidden = false;
  }
  svg.onpointermove = svg.onpointerdown = (event) => show(event.clientX - svg.getBoundingClientRect().left);
  svg.onkeydown = (event) => {
    const move = { ArrowLeft: -4, ArrowRight: 4 }[event.key];
    if (move) show(last + move);
  };
  svg.onpointerleave = svg.onblur = (event) => {
    if (event.pointerType === "touch") return;
    cursor.replaceChildren();
    tip.hidden = true;
  };
}

const runs = JSON.parse(document.getElementById("data")?.textContent ?? "[]");
const ends = runs.flatMap((run) => Object.values(run.series).map((line) => (line.to ?? line.x).at(-1)));
for (const figure of document.querySelectorAll(".chart")) {
  const redraw = () => draw(figure, runs, Math.max(1, ...ends)), button = figure.querySelector("button");
  redraw();
  new ResizeObserver(redraw).observe(figure);
  button.onclick = () => {
    button.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
    redraw();
  };
}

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
