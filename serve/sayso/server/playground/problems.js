// Mistakes, in the form's own words and at the field that can mend them.

const MOST_LEVELS = 10;

class Problem extends Error {
  constructor(field, message) {
    super(message);
    this.field = field;
  }
}

const repeated = (names) => names.findIndex((name, at) => names.indexOf(name) !== at);

// Throws the first mistake that needs no server to find.
function checkForm(questions) {
  if ($("#is-json").checked) {
    let state;
    try {
      state = JSON.parse($("#state").value);
    } catch (error) {
      throw new Problem($("#state"), `The state is not valid JSON: ${error.message}`);
    }
    if (state === null || !["object", "string"].includes(typeof state)) throw new Problem($("#state"), "A JSON state is an object, an array or a string.");
  }
  if (!questions.length) throw new Problem($("#add-question"), "Add at least one question.");
  const twice = repeated(questions.map(({ name }) => name));
  questions.forEach(({ card, name, type, instructions, lines, strayDescription }, at) => {
    const [nameField, criteria] = [$(".name", card), $(".criteria", card)];
    if (!name.trim()) throw new Problem(nameField, "Give this question a name. Its answer appears under that name.");
    if (at === twice) throw new Problem(nameField, "An earlier question has this name. Give each its own.");
    if (type === "noul" && !instructions.trim()) throw new Problem($(".instructions", card), "What should be decided? Write it here. The name only labels the answer.");
    if (hasOptions(type) && !lines.length) throw new Problem(criteria, "Write the options, one on each line.");
    if (HINTS[type] && repeated(lines) >= 0) throw new Problem(criteria, `“${lines[repeated(lines)]}” is listed twice.`);
    if (hasOptions(type) && strayDescription) throw new Problem($(".descriptions", card), `“${strayDescription}” describes no option. Put it on its option's line.`);
    if (type === "score" && (lines.length < 2 || lines.length > MOST_LEVELS)) {
      throw new Problem(criteria, `Write 2 to ${MOST_LEVELS} levels, one on each line and lowest first. This has ${lines.length}.`);
    }
  });
}

function schemaProblem({ loc: [, part, name, , field], msg }, questions) {
  const card = part === "questions" && questions.find((question) => question.name === name)?.card;
  if (card) return new Problem($(field === "criteria" ? ".criteria" : field ? ".instructions" : ".name", card), `${msg}.`);
  return new Problem($({ questions: "#add-question", images: "#add-image" }[part] ?? "#state"), `${msg}.`);
}

async function refusal(response, questions, hasKey) {
  const detail = (await response.json().catch(() => ({}))).detail;
  if (Array.isArray(detail)) return schemaProblem(detail[0], questions);
  const message = detail?.message ?? `The server answered ${response.status} ${response.statusText}.`;
  if (response.status === 401) return new Problem($("#key"), hasKey ? "The server refused this key." : "This server needs a key. Enter one here.");
  if (response.status === 403 || message.startsWith("Unknown model")) return new Problem($("#model"), message);
  if (response.status === 413 || detail?.error_type === "max_tokens_exceeded") {
    const longest = $$("#state, .instructions, .lines textarea").filter((field) => field.offsetParent).reduce((a, b) => (b.value.length > a.value.length ? b : a));
    return new Problem(longest, message);
  }
  if (response.status !== 400) return new Problem($("#ask"), message);
  // The server quotes the name of a question that it refuses.
  const named = questions.find(({ name }) => ["'", '"'].some((quote) => message.includes(`uestion ${quote}${name}${quote}`)));
  if (named) return new Problem($(named.saved ? ".name" : ".instructions", named.card), message);
  return new Problem($(/image/i.test(message) ? "#add-image" : "#ask"), message);
}

function clearProblem() {
  $("#problem")?.remove();
  for (const field of $$("[aria-describedby=problem]")) ["aria-describedby", "aria-invalid"].forEach((name) => field.removeAttribute(name));
}

function showProblem({ field = $("#ask"), message }) {
  clearProblem();
  const note = Object.assign(make("p", "", message), { id: "problem" });
  note.setAttribute("role", "alert");
  if (field.parentElement.matches(".row, .lines")) field.parentElement.append(note);
  else field.after(note);
  field.setAttribute("aria-describedby", "problem");
  if (!field.matches("button")) field.setAttribute("aria-invalid", "true");
  field.focus({ preventScroll: true });
  note.scrollIntoView({ block: "center" });
}
