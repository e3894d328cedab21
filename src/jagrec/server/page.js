// All text reaches the page as text nodes, and never as HTML.
const $ = (id) => document.getElementById(id);
const SHOWN_USERS = 8, SHOWN_ITEMS = 6;
const state = { user: null, history: [], key: sessionStorage.getItem("jagrec-key") };
const latest = {}, OVERTAKEN = undefined;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

// Ids may have more digits than a JavaScript number, so long ones stay text.
function parse(text) {
  return JSON.parse(text.replace(/"(?:[^"\\]|\\.)*"|-?\d[\d.eE+-]*/g,
    (token) => (/^-?\d{16,}$/.test(token) ? `"${token}"` : token)));
}

// Returns the reply; null if it failed; or OVERTAKEN if a later request of its kind has been sent.
async function ask(path, body) {
  const kind = path.split("?")[0], ticket = (latest[kind] = {});
  const headers = state.key ? { Authorization: `Bearer ${state.key}` } : {};
  let response, reply;
  try {
    response = await fetch(path, body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers });
    reply = parse(await response.text());
  } catch {
    response = null;
  }
  if (latest[kind] !== ticket) return OVERTAKEN;
  if (!response) {
    showError("The server does not answer. Check that it runs, and try again.");
    return null;
  }
  if (response.status === 401) {
    showError(state.key ? "That is not the server's key." : "");
    $("about").textContent = "";
    $("unlock").hidden = false;
    $("retrieval").hidden = $("ranking").hidden = true;
    $("key").focus();
    return null;
  }
  showError(response.ok ? "" : reply.error[0].toUpperCase() + reply.error.slice(1));
  return response.ok ? reply : null;
}

function itemsIn(reply) {
  return reply.items.map((id, i) => ({ id, title: reply.titles?.[i], score: reply.scores?.[i] }));
}

function nameOf(item) {
  return item.title || String(item.id);
}

function row(item, onclick, rank) {
  const name = element("span", { className: "name" }, nameOf(item));
  if (item.title) name.append(" ", element("small", {}, String(item.id)));
  const figure = (text) => element("span", { className: "figure" }, text);
  const parts = rank ? [figure(String(rank)), name, figure(item.score.toFixed(3))] : [name, figure("Add")];
  return element("li", {}, element("button", { type: "button", onclick }, ...parts));
}

function fill(list, rows, whenEmpty) {
  list.replaceChildren(...(rows.length ? rows : [element("li", { className: "hint" }, whenEmpty)]));
}

function markUser() {
  for (const button of $("users").querySelectorAll("button")) {
    button.setAttribute("aria-pressed", button.textContent === String(state.user));
  }
}

async function searchUsers() {
  const reply = await ask(`users?q=${encodeURIComponent($("user").value.trim())}`);
  if (!reply) return;
  const chip = (user) => element("li", {}, element("button", { type: "button", onclick: () => choose(user, []) }, String(user)));
  fill($("users"), reply.users.slice(0, SHOWN_USERS).map(chip), "No user has that in their id.");
  markUser();
}

async function searchItems() {
  const reply = await ask(`items?q=${encodeURIComponent($("item").value.trim())}`);
  if (!reply) return [];
  const items = itemsIn(reply).slice(0, SHOWN_ITEMS);
  fill($("items"), items.map((item) => row(item, () => choose(null, [...state.history, item]))), "No item matches.");
  return items;
}

async function choose(user, history) {
  Object.assign(state, { user, history });
  markUser();
  $("history").replaceChildren(...history.map((item, place) => {
    const onclick = () => {
      choose(null, history.filter((_, other) => other !== place));
      $("item").focus();
    };
    const button = element("button", { type: "button", onclick }, `${nameOf(item)} ×`);
    button.setAttribute("aria-label", `Remove ${nameOf(item)}`);
    return element("li", {}, button);
  }));
  const reply = await ask("recommend", user === null ? { history: history.map((item) => item.id) } : { user });
  if (!reply) return;
  const count = `${history.length} item${history.length === 1 ? "" : "s"}`;
  const known = user === null ? `After a history of ${count}.` : `For user ${user}.`;
  const unknown = user === null ? "Pick a user or add items to make it personal." : `The model does not know ${user}.`;
  $("list-note").textContent = reply.source === "history" ? known : `What is popular now. ${unknown}`;
  fill($("list"), itemsIn(reply).map((item, i) => row(item, () => showSimilar(item), i + 1)), "No item is left to recommend.");
}

async function showSimilar(item) {
  const reply = await ask("similar", { item: item.id });
  if (!reply) return;
  $("similar-note").textContent = `Like ${nameOf(item)}.`;
  fill($("similar"), itemsIn(reply).map((other, i) => row(other, () => showSimilar(other), i + 1)), "The model knows none.");
  $("similar-title").focus();
}

function onSubmit(id, action) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}

function showRanking({ columns, labels }) {
  const asked = columns.filter((column) => column.is_required);
  const hints = { list: "list, with | between items", vector: "numbers, with commas" };
  const inputs = asked.map((column, i) => {
    const value = [column.example ?? ""].flat().join(column.kind === "list" ? "|" : ", ");
    return element("input", { id: `field-${i}`, value, autocomplete: "off" });
  });
  $("fields").replaceChildren(...asked.map((column, i) => {
    const hint = element("small", {}, hints[column.kind] ?? column.kind);
    const label = element("label", { htmlFor: inputs[i].id }, `${column.name} `, hint);
    const choices = element("datalist", { id: `choices-${i}` }, ...column.choices.map((value) => element("option", { value })));
    inputs[i].setAttribute("list", choices.id);
    return element("div", {}, label, inputs[i], choices);
  }));
  onSubmit("ranking", async () => {
    const valueOf = (column, text) => (!text ? null : column.kind === "list" ? text.split("|") : text);
    const entries = asked.map((column, i) => [column.name, valueOf(column, inputs[i].value.trim())]);
    const reply = await ask("predict", { rows: [Object.fromEntries(entries)] });
    if (reply === OVERTAKEN) return;
    const scores = reply ? [reply.predictions[0]].flat() : [];
    $("score").textContent = scores.map((score, i) => `${labels[i]}: ${score.toPrecision(4)}`).join("\n") || "No score.";
    asked.forEach((column, i) => {
      const isBlamed = !reply && $("error").textContent.includes(`column '${column.name}'`);
      inputs[i].setAttribute("aria-invalid", isBlamed);
      if (isBlamed) inputs[i].focus();
    });
  });
}

async function start() {
  const about = await ask("model");
  if (!about) return;
  const versions = Object.entries(about.versions).map(([task, version]) => `${task} model ${version}`);
  $("about").textContent = versions.join(", ");
  $("unlock").hidden = true;
  $("ranking").hidden = !about.ranking;
  $("retrieval").hidden = !about.retrieval;
  if (about.ranking) showRanking(about.ranking);
  if (about.retrieval) await Promise.all([searchUsers(), searchItems(), choose(null, [])]);
}

onSubmit("unlock", () => {
  const key = $("key").value.trim();
  if (!/^[ -~]+$/.test(key)) return showError("That is not the server's key.");
  sessionStorage.setItem("jagrec-key", (state.key = key));
  start();
});
onSubmit("user-form", () => choose($("user").value.trim() || null, []));
onSubmit("item-form", async () => {
  const [first] = await searchItems();
  if (first) choose(null, [...state.history, first]);
});
$("user").oninput = searchUsers;
$("item").oninput = searchItems;
start();
