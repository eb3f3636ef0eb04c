// The answers, each beside the last one to the same question.

// A choice of more options than the first number shows only as many as the second.
const MOST_BARS = 8;
const FOLDED_BARS = 5;
const REFERRALS = {
  unsure: "Refer it to a person: the model is unsure. Its probability is below the fit's threshold.",
  unfamiliar: "Refer it to a person: the state is unfamiliar. It is unlike the rows that the fit learned from.",
};

// By a question's card, so that it goes when the card does: its last type and verdict, and its options' probabilities.
const lastAnswers = new WeakMap();

// It reads only the answer, because the form does not hold a saved question's options.
function interpret({ type, noul, choice, set, score, legend, probabilities }) {
  if (type === "noul") return { verdict: noul > 0.5 ? "yes" : "no", rows: [["yes", noul], ["no", 1 - noul]] };
  const ranked = Object.entries(probabilities).sort((a, b) => b[1] - a[1]);
  if (type === "choice") return { verdict: choice, rows: ranked };
  if (type === "set") return { verdict: set.join(", ") || "(none)", meaning: "Each option has its own probability. The set has those over 50%.", rows: ranked };
  const rows = Object.entries(legend).map(([level, name]) => [asText(name), probabilities[level]]);
  const [verdict] = rows.reduce((a, b) => (b[1] > a[1] ? b : a));
  const meaning = `The score is ${score.toFixed(2)}: the average level, weighted by probability, from 0 (${rows[0][0]}) to ${rows.length - 1} (${rows.at(-1)[0]}).`;
  return { verdict, meaning, rows };
}

function advice({ x_fit, x_fit_id, x_act, x_refer, x_model }) {
  const model = x_model ? `The model ${x_model} answered. ` : "";
  if (!x_fit) return [make("p", "faint", `${model}No fit applies, so these are the model's own probabilities.`)];
  const origin = make("p", "faint", `${model}The fit ${x_fit} (${x_fit_id}) gave this answer.`);
  if (x_act === undefined) return [origin, make("p", "faint", "The fit has no threshold for acting on it.")];
  return [x_act ? make("p", "act", "It may be acted on.") : make("p", "refer", REFERRALS[x_refer]), origin];
}

function move(probability, before) {
  const points = before === undefined ? null : Math.round(1000 * (probability - before)) / 10;
  return make("span", "move", points === null ? "new" : points ? `${points > 0 ? "+" : "−"}${Math.abs(points).toFixed(1)}` : "same");
}

function answerCard({ card, name, instructions, saved }, answer) {
  const { verdict, meaning, rows } = interpret(answer);
  const last = lastAnswers.get(card)?.type === answer.type && lastAnswers.get(card);
  lastAnswers.set(card, { type: answer.type, verdict, probabilities: new Map(rows) });
  const bars = rows.map(([label, probability]) => {
    const fill = make("div", "fill");
    fill.style.width = `${100 * probability}%`;
    const cells = [make("span", "label", label), make("div", "track", fill), make("span", "share", percent(probability))];
    return make("div", "bar", ...cells, ...(last ? [move(probability, last.probabilities.get(label))] : []));
  });
  if (answer.type === "choice" && bars.length > MOST_BARS) {
    const rest = rows.slice(FOLDED_BARS).reduce((sum, [, probability]) => sum + probability, 0);
    const summary = make("summary", "", `${bars.length - FOLDED_BARS} more options, ${percent(rest)} in all`);
    bars.push(make("details", "", summary, ...bars.splice(FOLDED_BARS)));
  }
  const unfolded = Math.max(FOLDED_BARS, answer.set?.length ?? bars.length);
  if (bars.length > unfolded + MOST_BARS - FOLDED_BARS) {
    const summary = make("summary", "", `${bars.length - unfolded} more options, each at most ${percent(rows[unfolded][1])}`);
    bars.push(make("details", "", summary, ...bars.splice(unfolded)));
  }
  const text = (saved ? asText(savedQuestions.get(saved)?.instructions ?? null) : instructions).trim();
  const heading = [make("h3", "", text || name), ...(text ? [make("span", "faint", name)] : []), make("span", "verdict", verdict)];
  if (last && last.verdict !== verdict) heading.push(make("span", "was faint", `was ${last.verdict}`));
  const notes = [...(meaning ? [make("p", "faint", meaning)] : []), ...advice(answer)];
  return make("div", "answer card", make("div", "row", ...heading), ...bars, ...notes);
}

function showAnswers(questions, { model, answers }, headers, milliseconds) {
  const header = (name) => headers.get(`x-sayso-${name}`);
  const facts = [
    ["Answered by", model],
    ["Latency", `${Math.round(milliseconds)} ms`],
    ["Replica", header("replica")],
    ["Computed tokens", header("computed-tokens")],
    ["Cached tokens", header("cached-tokens")],
    ["Estimated options", header("estimated-labels")],
  ];
  $("#facts").replaceChildren(...facts.filter(([, value]) => value).map(([term, value]) => make("div", "", make("dt", "", term), make("dd", "", value))));
  $("#answers").replaceChildren(...questions.map((question) => answerCard(question, answers[question.name])));
  $("#answers").append(make("p", "faint", "A fit adjusts a model's answers to your own labels. The commands sayso learn and sayso calibrate make one."));
  if ($(".move")) $("#answers").append(make("p", "faint", "The last column is the move since the previous answer, in percentage points."));
}
