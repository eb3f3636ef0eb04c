// What the page does when its user acts.

// The bodies that the answers and the copy were made from, the request in flight, and the latest listing of models or questions.
let answeredBody, copiedBody, asking, listing;

function markWhatIsStale() {
  const body = writeBody(readQuestions());
  $("#stale").hidden = !answeredBody || answeredBody === body;
  if (copiedBody && (copiedBody !== body || $("#snippet").hidden)) {
    $("#copied").textContent = copiedBody === body ? "" : "The copy is out of date.";
    $("#snippet").hidden = copiedBody !== body;
  }
}

function edited() {
  clearProblem();
  saveWork();
  markWhatIsStale();
}

// Ask is not disabled, so that it keeps the focus.
function setAsking(controller) {
  if (document.activeElement === $("#cancel")) $("#ask").focus({ preventScroll: true });
  asking = controller;
  $("#ask").ariaDisabled = Boolean(controller);
  $("#cancel").hidden = !controller;
}

async function ask(event) {
  event.preventDefault();
  if (asking) return;
  clearProblem();
  const controller = new AbortController();
  setAsking(controller);
  $("#progress").textContent = "Deciding…";
  try {
    // A listing may still choose the model and the questions.
    await Promise.race([listing, new Promise((resolve) => (controller.signal.onabort = resolve))]);
    const questions = readQuestions();
    checkForm(questions);
    const request = { method: "POST", headers: headers(), body: writeBody(questions), signal: controller.signal };
    const began = performance.now();
    const response = await fetch(endpoint, request).catch(() => Promise.reject(new Error("The server cannot be reached.")));
    if (!response.ok) throw await refusal(response, questions, "authorization" in request.headers);
    const [result, milliseconds] = [await response.json(), performance.now() - began];
    await catchUpWith(questions, result.answers);
    showAnswers(questions, result, response.headers, milliseconds);
    answeredBody = request.body;
    setAsking(null);
    $("#progress").textContent = "Answered.";
    markWhatIsStale();
    // On a narrow screen the answers stand below the form.
    if ($("#facts").getBoundingClientRect().top > innerHeight - 100) $("#answers-title").scrollIntoView();
  } catch (error) {
    setAsking(null);
    $("#progress").textContent = controller.signal.aborted ? "Cancelled." : "";
    if (!controller.signal.aborted) showProblem(error);
  }
}

async function copy(language) {
  try {
    checkForm(readQuestions());
  } catch (error) {
    return showProblem(error);
  }
  copiedBody = writeBody(readQuestions());
  const snippet = SNIPPETS[language](copiedBody, Boolean($("#key").value.trim()));
  Object.assign($("#snippet"), { hidden: false, textContent: snippet });
  // Browsers open the clipboard only to a page on localhost or HTTPS.
  const isCopied = await navigator.clipboard?.writeText(snippet).then(() => true, () => false);
  if (!isCopied) getSelection().selectAllChildren($("#snippet"));
  $("#copied").textContent = isCopied ? "Copied." : "Selected: press Ctrl+C.";
}

// Without the list, a request names the model that was kept, or gets the server's default.
async function listModels() {
  const models = (await fetchList("models"))?.models;
  if (!models?.length) return;
  const chosen = $("#model").value;
  $("#model").replaceChildren(...models.map(({ name, x_status }) => new Option(x_status === "unavailable" ? `${name} (unavailable)` : name, name)));
  // Only a catalog's entries have one of these fields.
  hasCatalog = models.some((card) => card.x_status || card.x_route);
  if (models.some(({ name }) => name === chosen)) $("#model").value = chosen;
  markWhatIsStale();
  await listSaved();
  // Some models answer nothing but their saved questions.
  if (savedQuestions.size && !answeredBody && exampleName(readWork()) === FIRST_EXAMPLE) loadExample(SAVED_EXAMPLE);
}

// Returns the first of the names for 1, 2 and so on that no question has.
function freeName(nameFor) {
  const taken = new Set(readQuestions().map(({ name }) => name));
  let number = 1;
  while (taken.has(nameFor(number))) number++;
  return nameFor(number);
}

$("#example").onchange = () => loadExample($("#example").value);
$("#bring-back").onclick = bringBack;
$("#form").oninput = $("#model").oninput = edited;
$("#model").onchange = () => (listing = listSaved());
$("#key").oninput = clearProblem;
$("#key").onchange = () => (listing = listModels());
$("#key").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  listing = listModels();
  ask(event);
};
$("#form").onsubmit = ask;
$("#cancel").onclick = () => asking?.abort();
document.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) ask(event);
  if (event.key === "Escape") asking?.abort();
};
$("#add-question").onclick = () => {
  $(".instructions", addQuestion({ name: freeName((number) => `q${number}`), type: "noul" })).focus();
  edited();
};
$("#add-saved").onclick = () => {
  const saved = $("#saved").value;
  $(".name", addQuestion({ name: freeName((number) => (number > 1 ? `${saved} ${number}` : saved)), saved })).focus();
  edited();
};
$("#add-image").onclick = () => $("#file").click();
$("#file").onchange = () => {
  for (const file of $("#file").files) {
    const reader = new FileReader();
    reader.onload = () => {
      addImage([file.name, reader.result]);
      edited();
    };
    reader.readAsDataURL(file);
  }
  $("#file").value = "";
};
$("#copy-curl").onclick = () => copy("curl");
$("#copy-python").onclick = () => copy("python");

const keptModel = restoreWork();
hasCatalog = Boolean(keptModel);
$("#model").append(new Option(keptModel || "the default", keptModel));
listExamples();
saveWork();
listing = listModels();
