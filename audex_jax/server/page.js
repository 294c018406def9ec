const $ = (selector, within = document) => within.querySelector(selector);
const sliders = [$("#cfg_scale"), $("#temperature")];
const USER_CLIP = "/clip"; // no voice can have this name
const FAULTS = {
  cut_off: "The audio was cut off before the text ended.",
  silent: "The audio is silent.",
  instant_stop: "The audio seems too short for the text.",
  run_on: "The audio seems too long for the text.",
  stall: "The audio has a long pause.",
};
let model, clip, recorder, running;

function showStatus(message, isError = false) {
  $("#status").textContent = message;
  $("#status").className = isError ? "error" : "";
}

async function callApi(route, options = {}) {
  const key = $("#key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("That API key is wrong.");
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key}` };
  const response = await fetch(route, { headers, ...options });
  if (response.ok) return response;
  if (response.status === 401) {
    $("#key-row").hidden = false;
    throw new Error(key ? "That API key is wrong." : "Enter this server's API key.");
  }
  const message = (await response.json().catch(() => null))?.error?.message; // a proxy sends HTML
  if (!message) throw new Error(`The server did not answer properly (status ${response.status}).`);
  throw new Error(`${message[0].toUpperCase()}${message.slice(1)}.`);
}

async function getJson(route) {
  const response = await callApi(route);
  return response.json();
}

async function loadModel() {
  const isFirst = !model;
  const models = await getJson("v1/models");
  const { voices } = await getJson("v1/audio/voices");
  const names = voices.map((voice) => voice.id ?? voice);
  const chosen = $("#voice").value;
  model = models.data[0];
  $("#model").textContent = model.id;
  $("#voice").replaceChildren(...names.map((name) => new Option(name, name)));
  if (model.can_clone) $("#voice").add(new Option("Record or upload a clip…", USER_CLIP));
  if (!isFirst) $("#voice").value = chosen;
  $("#cfg_scale").min = model.guidance?.unguided ?? 1;
  for (const slider of sliders) {
    slider.parentElement.hidden = !(slider.id in model.defaults);
    if (isFirst && !slider.dataset.isMoved) slider.value = model.defaults[slider.id];
    slider.nextElementSibling.value = slider.value;
  }
  updateCount();
  showStatus("");
}

function updateCount() {
  if (!model) return;
  const length = [...$("#text").value].length;
  const limit = model.limits.text_characters;
  $("#count").textContent = `${length.toLocaleString()} of ${limit.toLocaleString()} characters`;
  $("#count").classList.toggle("error", length > limit);
  $("#text").setCustomValidity(length > limit ? "The text is too long." : "");
}

function useClip(blob) {
  clip = blob;
  URL.revokeObjectURL($("#preview").src);
  $("#preview").hidden = !blob;
  if (blob) $("#preview").src = URL.createObjectURL(blob);
}

async function record() {
  if (recorder) return recorder.stop();
  if (!navigator.mediaDevices) throw new Error("A browser records only on localhost or over HTTPS.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch(() => {
    throw new Error("The microphone could not be opened.");
  });
  recorder = new MediaRecorder(stream);
  recorder.ondataavailable = ({ data }) => {
    for (const track of stream.getTracks()) track.stop();
    recorder = null;
    $("#clip").value = "";
    $("#record").textContent = "Record";
    useClip(data);
  };
  recorder.start();
  $("#record").textContent = "Stop recording";
}

async function voiceFields() {
  if ($("#voice").value !== USER_CLIP) return { voice: $("#voice").value };
  if (!clip) throw new Error("Record a clip or choose a file first.");
  const reader = new FileReader();
  reader.readAsDataURL(clip);
  await new Promise((resolve) => (reader.onloadend = resolve));
  return { ref_audio: reader.result.split(",").at(-1), ref_text: $("#ref_text").value };
}

function addTake(text, settings, audio, flags) {
  const take = $("template").content.cloneNode(true);
  const number = $("#takes").children.length + 1;
  const player = $("audio", take);
  const faults = flags.map((flag) => FAULTS[flag] ?? flag).join(" ");
  $(".said", take).textContent = `${number}. ${text}`;
  $(".settings", take).textContent = settings.join(" · ");
  $(".error", take).textContent = faults;
  player.src = $("a", take).href = URL.createObjectURL(audio);
  $("a", take).download = `take-${number}.wav`;
  player.onplay = () => {
    for (const other of document.querySelectorAll("audio")) {
      if (other !== player) other.pause();
    }
  };
  $("#takes").prepend(take);
  player.play().catch(() => {}); // a browser may insist on a click
  showStatus(faults || `Take ${number} is ready.`, Boolean(faults));
}

async function speak(signal) {
  if (!model) await loadModel();
  const request = { input: $("#text").value, ...(await voiceFields()) };
  const seed = BigInt($("#seed").value);
  const settings = [`voice ${request.voice ?? clip.name ?? "recorded"}`];
  for (const slider of sliders) {
    if (slider.parentElement.hidden) continue;
    request[slider.id] = slider.valueAsNumber;
    settings.push(`${slider.parentElement.firstChild.data.toLowerCase()}${slider.value}`);
  }
  const body = `{"seed":${seed},${JSON.stringify(request).slice(1)}`; // a Number would round it
  const response = await callApi("v1/audio/speech", { method: "POST", body, signal });
  const flags = (response.headers.get("X-Flags") ?? "").split(",").filter(Boolean);
  addTake(request.input, [...settings, `seed ${seed}`], await response.blob(), flags);
}

function showError(error) {
  if (error.name === "AbortError") return showStatus("Cancelled.");
  showStatus(error instanceof TypeError ? "The server cannot be reached. Is it still running?" : error.message, true);
}

// The button is never disabled, since that would take the focus from it.
$("form").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return;
  running = new AbortController();
  const start = Date.now();
  const clock = setInterval(() => showStatus(`Speaking… ${Math.round((Date.now() - start) / 1000)} s`), 1000);
  showStatus("Speaking…");
  $("#cancel").hidden = $("progress").hidden = false;
  await speak(running.signal).catch(showError);
  clearInterval(clock);
  if (document.activeElement === $("#cancel")) $("#speak").focus();
  $("#cancel").hidden = $("progress").hidden = true;
  running = null;
};
for (const slider of sliders) {
  slider.oninput = () => {
    slider.nextElementSibling.value = slider.value;
    slider.dataset.isMoved = "true";
  };
}
$("#cancel").onclick = () => running.abort();
$("#text").oninput = updateCount;
$("#voice").onchange = () => ($("#cloning").hidden = $("#voice").value !== USER_CLIP);
$("#clip").onchange = () => useClip($("#clip").files[0]);
$("#record").onclick = () => record().catch(showError);
$("#key").onchange = () => loadModel().catch(showError);
loadModel().catch(showError);
