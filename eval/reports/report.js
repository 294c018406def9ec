const PAGE = 30;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("takes").textContent);
const takes = data.takes.map(([cell, seed, sentence, heard, flags, path, figures]) => (
  { cell, seed, sentence, heard, flags, path, figures }
));
const worstFirst = [...takes].sort((a, b) => b.figures[0] - a.figures[0] || b.flags.length - a.flags.length);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function row(take, title, ...extras) {
  const figures = take.figures.map((figure, index) => `${data.metrics[index]} ${figure}`);
  const seed = take.seed === null ? [] : [`seed ${take.seed}`];
  const src = take.path.split("/").map(encodeURIComponent).join("/");
  return element("article", {},
    element("div", {},
      element("p", { dir: "auto" }, title),
      element("p", { dir: "auto", className: "quiet" }, `Heard: ${take.heard}`),
      element("p", { className: "quiet" }, [...figures, ...seed, ""].join(" · "),
        element("b", { className: "flag" }, take.flags.join(", ")), " ", ...extras)),
    element("audio", { controls: true, preload: "none", src }));
}

function showSentence() {
  const own = takes.filter((take) => take.sentence == byId("sentence").value && String(take.seed) == byId("seed").value);
  byId("one").replaceChildren(...own.map((take) => row(take, element("b", {}, data.cells[take.cell]))));
}

function play(players) {
  const [player, ...rest] = players;
  if (!player) return;
  player.onended = () => { player.onended = null; play(rest); };
  player.currentTime = 0;
  player.play().catch((error) => error.name == "AbortError" || play(rest));
}

function compare(take) {
  byId("sentence").value = take.sentence;
  byId("seed").value = String(take.seed);
  showSentence();
  byId("across").scrollIntoView();
  byId("play").focus({ preventScroll: true });
}

function showMore() {
  const [cell, flag, shown] = [byId("cell").value, byId("flag").value, byId("all").children.length];
  const own = worstFirst.filter((take) => (cell == "" || take.cell == cell) && (flag == "" || take.flags.includes(flag)));
  byId("all").append(...own.slice(shown, shown + PAGE).map((take) => row(
    take,
    data.sentences[take.sentence][1],
    `${data.cells[take.cell]} `,
    element("button", { type: "button", onclick: () => compare(take) }, "In every cell"),
  )));
  byId("count").textContent = `${own.length} of ${takes.length}`;
  byId("more").hidden = shown + PAGE >= own.length;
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
