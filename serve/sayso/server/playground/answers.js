// The answers, each beside the last one to the same question.

// A choice of more options than the first number shows only as many as the second.
const MOST_BARS = 8;
const FOLDED_BARS = 5;
const ADVICE = { true: "It may be acted on.", false: "It should be referred to a person.", undefined: "The fit has no threshold for acting on it." };

// By a question's type and name: its last verdict, and its options' probabilities.
const lastAnswers = new Map();

function interpret({ type, lines, options }, answer) {
  if (type === "noul") return { verdict: answer.noul > 0.5 ? "yes" : "no", rows: [["yes", answer.noul], ["no", 1 - answer.noul]] };
  if (type === "choice") {
    return { verdict: answer.choice, rows: options.map(([key]) => [key, answer.probabilities[key]]).sort((a, b) => b[1] - a[1]) };
  }
  const [verdict, top] = [answer.score.toFixed(2), lines.length - 1];
  const meaning = `${verdict} is the average level, weighted by probability, on a scale from 0 (${lines[0]}) to ${top} (${lines[top]}).`;
  return { verdict, meaning, rows: lines.map((line, level) => [`${level}: ${line}`, answer.probabilities[level]]) };
}

function move(probability, before) {
  const points = before === undefined ? null : Math.round(1000 * (probability - before)) / 10;
  return make("span", "move", points === null ? "new" : points ? `${points > 0 ? "+" : "−"}${Math.abs(points).toFixed(1)}` : "same");
}

function answerCard(question, answer) {
  const key = `${question.type} ${question.name}`;
  const [last, { verdict, meaning, rows }] = [lastAnswers.get(key), interpret(question, answer)];
  lastAnswers.set(key, { verdict, probabilities: new Map(rows) });
  const bars = rows.map(([label, probability]) => {
    const fill = make("div", "fill");
    fill.style.width = `${100 * probability}%`;
    const cells = [make("span", "label", label), make("div", "track", fill), make("span", "share", `${(100 * probability).toFixed(1)}%`)];
    return make("div", "bar", ...cells, ...(last ? [move(probability, last.probabilities.get(label))] : []));
  });
  if (question.type === "choice" && bars.length > MOST_BARS) {
    const rest = rows.slice(FOLDED_BARS).reduce((sum, [, probability]) => sum + probability, 0);
    const summary = make("summary", "", `${bars.length - FOLDED_BARS} more options, ${(100 * rest).toFixed(1)}% in all`);
    bars.push(make("details", "", summary, ...bars.splice(FOLDED_BARS)));
  }
  const heading = [make("strong", "", question.name), make("span", "verdict", verdict)];
  if (last && last.verdict !== verdict) heading.push(make("span", "was faint", `was ${last.verdict}`));
  const fit = answer.x_fit ? `The fit ${answer.x_fit} gave this answer. ${ADVICE[answer.x_act]}` : "No fit applies, so these are the model's own probabilities.";
  const notes = [meaning, `${answer.x_model ? `The model ${answer.x_model} answered. ` : ""}${fit}`].filter(Boolean);
  return make("div", "answer card", make("div", "row", ...heading), ...bars, ...notes.map((note) => make("p", "faint", note)));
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
