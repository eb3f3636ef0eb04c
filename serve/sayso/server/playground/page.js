// What the page does when its user acts.

// The bodies that the answers and the copy were made from, and the request in flight.
let answeredBody, copiedBody, asking;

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

function setAsking(controller) {
  const [from, to] = controller ? [$("#ask"), $("#cancel")] : [$("#cancel"), $("#ask")];
  const hadFocus = document.activeElement === from;
  asking = controller;
  $("#ask").disabled = Boolean(controller);
  $("#cancel").hidden = !controller;
  if (hadFocus) to.focus({ preventScroll: true });
}

async function ask(event) {
  event.preventDefault();
  if (asking) return;
  clearProblem();
  const [questions, controller] = [readQuestions(), new AbortController()];
  try {
    checkForm(questions);
    const request = { method: "POST", headers: headers(), body: writeBody(questions), signal: controller.signal };
    setAsking(controller);
    $("#progress").textContent = "Deciding…";
    const began = performance.now();
    const response = await fetch(endpoint, request).catch(() => Promise.reject(new Error("The server cannot be reached.")));
    if (!response.ok) throw await refusal(response, questions, "authorization" in request.headers);
    showAnswers(questions, await response.json(), response.headers, performance.now() - began);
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

// Until the list arrives, a request names the model that was kept, or gets the server's default.
async function listModels() {
  let models;
  try {
    ({ models } = await (await fetch(new URL("models", endpoint), { headers: headers() })).json());
  } catch {
    // Asking will say what is wrong with the key or the server.
    return;
  }
  if (!models?.length) return;
  const chosen = $("#model").value;
  $("#model").replaceChildren(...models.map(({ name, x_status }) => new Option(x_status === "unavailable" ? `${name} (unavailable)` : name, name)));
  // Only a catalog's entries have one of these fields.
  hasCatalog = models.some((card) => card.x_status || card.x_route);
  if (models.some(({ name }) => name === chosen)) $("#model").value = chosen;
  markWhatIsStale();
}

$("#example").append(Object.assign(new Option("My own work", ""), { disabled: true }), ...Object.keys(EXAMPLES).map((name) => new Option(name)));
$("#example").onchange = loadExample;
$("#bring-back").onclick = bringBack;
$("#form").oninput = $("#model").oninput = edited;
$("#key").oninput = clearProblem;
$("#key").onchange = listModels;
$("#form").onsubmit = ask;
$("#cancel").onclick = () => asking?.abort();
document.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) ask(event);
  if (event.key === "Escape") asking?.abort();
};
$("#add-question").onclick = () => {
  const taken = new Set(readQuestions().map(({ name }) => name));
  let number = taken.size + 1;
  while (taken.has(`q${number}`)) number++;
  $(".instructions", addQuestion([`q${number}`, "noul", "", ""])).focus();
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
saveWork();
listModels();
