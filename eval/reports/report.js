const PAGE_SIZE = 30;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("takes").textContent);
const takes = data.takes.map(([cell, seed, sentence, transcript, flags, path, values]) => (
  { cell, seed, sentence, transcript, flags, path, values }
));
// The first of a take's values is its CER.
const worstFirst = [...takes].sort((a, b) => b.values[0] - a.values[0] || b.flags.length - a.flags.length);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function row(take, title, ...extras) {
  const metrics = take.values.map((value, index) => `${data.metrics[index]} ${value}`);
  const seed = take.seed === null ? [] : [`seed ${take.seed}`];
  const src = take.path.split("/").map(encodeURIComponent).join("/");
  return element("article", {},
    element("div", {},
      element("p", { dir: "auto" }, title),
      element("p", { dir: "auto", className: "quiet" }, `Heard: ${take.transcript}`),
      element("p", { className: "quiet" }, [...metrics, ...seed, ""].join(" · "),
        element("b", { className: "flag" }, take.flags.join(", ")), " ", ...extras)),
    element("audio", { controls: true, preload: "none", src }));
}

function showSentence() {
  const sentence = byId("sentence").value;
  const seed = byId("seed").value;
  const matches = takes.filter((take) => take.sentence == sentence && String(take.seed) == seed);
  byId("one").replaceChildren(...matches.map((take) => row(take, element("b", {}, data.cells[take.cell]))));
}

function play(players) {
  const [player, ...rest] = players;
  if (!player) return;
  player.onended = () => { player.onended = null; play(rest); };
  player.currentTime = 0;
  player.play().catch((error) => {
    if (error.name != "AbortError") play(rest);
  });
}

function compare(take) {
  byId("sentence").value = take.sentence;
  byId("seed").value = String(take.seed);
  showSentence();
  byId("across").scrollIntoView();
  byId("play").focus({ preventScroll: true });
}

function showMore() {
  const cell = byId("cell").value;
  const flag = byId("flag").value;
  const shown = byId("all").children.length;
  const matches = worstFirst.filter((take) => (cell == "" || take.cell == cell) && (flag == "" || take.flags.includes(flag)));
  byId("all").append(...matches.slice(shown, shown + PAGE_SIZE).map((take) => row(
    take,
    data.sentences[take.sentence][1],
    `${data.cells[take.cell]} `,
    element("button", { type: "button", onclick: () => compare(take) }, "In every cell"),
  )));
  byId("count").textContent = `${matches.length} of ${takes.length}`;
  byId("more").hidden = shown + PAGE_SIZE >= matches.length;
}

data.cells.forEach((label, index) => byId("cell").add(new Option(label, index)));
data.sentences.forEach(([id, text], index) => byId("sentence").add(new Option(`${id}: ${text}`.slice(0, 80), index)));
new Set(takes.map((take) => take.seed)).forEach((seed) => byId("seed").add(new Option(seed ?? "none", String(seed))));
new Set(takes.flatMap((take) => take.flags)).forEach((flag) => byId("flag").add(new Option(flag)));
byId("sentence").onchange = byId("seed").onchange = showSentence;
byId("cell").onchange = byId("flag").onchange = () => { byId("all").replaceChildren(); showMore(); };
byId("more").onclick = showMore;
byId("play").onclick = () => {
  const players = [...byId("one").querySelectorAll("audio")];
  players.forEach((player) => { player.onended = null; player.pause(); });
  play(players);
};
showSentence();
showMore();
