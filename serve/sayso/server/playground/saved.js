// The chosen model's saved questions. A request names one, and the server supplies its newest wording.

const SAVED_EXAMPLE = "The saved questions";
const MOST_IN_EXAMPLE = 10;

// By name, as the server last listed them.
let savedQuestions = new Map();

const asText = (content) => (typeof content === "string" ? content : content === null ? "" : JSON.stringify(content));
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function describeSaved(name) {
  const title = make("p", "faint", `The saved question “${name}”.`);
  if (!savedQuestions.has(name)) return [title];
  const { type, instructions, criteria, threshold, scores } = savedQuestions.get(name);
  if (scores) title.append(` It was right on ${percent(scores.accuracy)} of ${scores.rows} test rows.`);
  if (threshold) title.append(` It acts from a probability of ${percent(threshold.top)}.`);
  const parts = [make("div", "", asText(instructions)), title];
  if (type === "noul") return parts;
  const lines = type === "score" ? criteria.map(asText) : Object.keys(criteria);
  const summary = make("summary", "", `${lines.length} ${type === "score" ? "levels" : "options"}`);
  return [...parts, make("details", "", summary, make("ul", "", ...lines.map((line) => make("li", "", line))))];
}

async function listSaved() {
  const model = chosenModel();
  const listed = await fetchList(`questions?model=${encodeURIComponent(model)}`);
  if (model !== chosenModel()) return;
  savedQuestions = new Map(listed?.questions.map((question) => [question.name, question]));
  const [names, picked] = [[...savedQuestions.keys()], $("#saved").value];
  $("#saved").replaceChildren(...names.map((name) => new Option(name, name, false, name === picked)));
  $("#saved-picker").hidden = !names.length;
  $$(".question").forEach(updateCard);
  const questions = names.slice(0, MOST_IN_EXAMPLE).map((name) => ({ name, saved: name }));
  if (names.length) EXAMPLES[SAVED_EXAMPLE] = { ...EXAMPLES[FIRST_EXAMPLE], questions };
  else delete EXAMPLES[SAVED_EXAMPLE];
  listExamples();
}

// A fit may be replaced while the page is open, and its question's text with it.
async function catchUpWith(questions, answers) {
  if (questions.some(({ name, saved }) => saved && answers[name].x_fit_id !== savedQuestions.get(saved)?.fit_id)) await listSaved();
}
