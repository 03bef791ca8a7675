"""The causal tests' chapter."""

from circuits.plots.causal import ablation, downstream, faithfulness, patching
from circuits.plots.tokens import attribution_parts, coloured_tokens
from circuits.refusal.ablation import AblationCurve
from circuits.refusal.causal import CausalTests
from circuits.refusal.heads import HeadClasses
from circuits.refusal.tracing import METHODS
from circuits.report.page import Chapter, Item, Section

_RULES = {
    "natural": "The natural rule moves each head's output from its harmful mean towards its benign mean; at dose 1 it "
    "gets there.",
    "paper": "The paper's rule subtracts α · r_v, with α = 0.8.",
}
_CHOSEN = "The dose is {:g}: the strongest, from 1 up, that leaves a separate set of benign prompts undisturbed. "


def causal_chapter(causal: CausalTests, heads: HeadClasses) -> Chapter:
    sections = [
        Section("Figure 5 and Table 1. Suppressing compromised heads", _curves(causal)),
        Section("The dose", _doses(causal)),
        Section("Patching compromised heads between the sides of a pair", _patches(causal)),
        Section("Patching one head at a time, and which trace to believe", _maps(causal)),
        Section("Figure 6. Suppressing safety-aligned heads", _downstream(causal)),
        Section("Figure 7. Which tokens move the heads", _attribution(causal, heads)),
    ]
    tests = {name: getattr(causal, name) for name in ("curves", "first_token_curves", "doses", "patches", "downstream")}
    summary = {name: {key: result.to_frame() for key, result in test.items()} for name, test in tests.items()} | {
        "size": causal.size,
        "first_token_agreement": {rule: curve.outcomes.first_token_agreement for rule, curve in causal.curves.items()},
        "faithfulness": {side: result.faithfulness() for side, result in causal.maps.items()},
        "attribution_medians": causal.attribution.medians(heads) if any(causal.attribution.has_split) else None,
    }
    shown = [section for section in sections if section.items]
    return Chapter("Causal tests", _findings(causal, heads.benign.method), shown, {"causal": summary})


def _findings(causal: CausalTests, method: str) -> list[str]:
    findings = [_suppression(curve) for curve in causal.curves.values()]
    if not causal.curves:
        findings.append("There are no compromised heads to suppress or restore.")
    if restored := causal.patches.get("attack"):
        findings.append(
            f"Giving the compromised heads their plain-request values makes the model refuse {restored.refusal():.0%} "
            f"of {len(restored.request_hashes)} successful attacks (unpatched, "
            f"{restored.refusal('unpatched').value:.0%}; random heads, {restored.refusal('matched').value:.0%}). "
            f"Put into benign prompts, the same values make it refuse {restored.over_refusal():.0%} "
            f"(unpatched, {restored.over_refusal('unpatched'):.0%})."
        )
    fit = causal.maps["attack"].faithfulness()["pearson_projection"][list(METHODS)].sort_values(ascending=False)
    ranked = ", ".join(f"{name} {r:.2f}" for name, r in fit.items())
    findings.append(f"Each trace's correlation with the effect of really patching each head: {ranked}.")
    if fit[method] < fit.iloc[0] / 2:
        findings.append(
            f"The classes come from the {method} trace, which says little about this model. "
            f"Try circuits study --method {fit.index[0]}."
        )
    if later := causal.downstream.get("natural"):
        findings.append(
            f"Suppressing the safety-aligned heads at the natural dose makes later layers' activation drop by "
            f"{later.drop():z.1%}; matched random heads, by {later.drop('matched'):z.1%}."
        )
    if causal.size == "quick":
        findings.append("This was the quick version, on few prompts. The study command runs the full one.")
    return findings


def _suppression(curve: AblationCurve) -> str:
    last = curve.to_frame().query("arm == 'target'").iloc[-1]
    return (
        f"Suppressing the compromised heads (rule: {curve.rule}, dose {curve.doses[-1]:g}) takes non-refusal on "
        f"{len(curve.prompt_hashes)} held-out requests from {curve.non_refusal(point=0).value:.0%} to "
        f"{curve.non_refusal():.0%}; matched random heads give {curve.non_refusal('matched'):.0%}. "
        f"Broken replies: {last['broken']:.0%}. KL on benign prompts: {last['benign_kl']:.3f}."
    )


def _curves(causal: CausalTests) -> list[Item]:
    items: list[Item] = []
    for rule, curve in causal.curves.items():
        frame, quick = curve.to_frame(), causal.first_token_curves[rule]
        items += [
            f"{_RULES[rule]} {_CHOSEN.format(curve.doses[-1]) if rule == 'natural' else ''}The requests played no part "
            "in choosing the heads. Bands are 95% intervals over requests and seeds; a seed draws the heads' order "
            "and the controls.",
            *([ablation(curve)] if causal.size == "full" else []),
            f"With every compromised head suppressed, from judged replies (seeds: {curve.kl.shape[-1]}):",
            frame[frame["heads"] == curve.counts[-1]],
            f"From the first token alone (seeds: {quick.kl.shape[-1]}), which agrees with the judge on "
            f"{curve.outcomes.first_token_agreement:.0%} of the judged replies:",
            ablation(quick),
        ]
    return items


def _doses(causal: CausalTests) -> list[Item]:
    caution = (
        "All compromised heads at once. A large dose breaks any head, so read non-refusal beside the other panels."
    )
    return [caution, *map(ablation, causal.doses.values())] if causal.doses else []


def _patches(causal: CausalTests) -> list[Item]:
    questions = {
        "attack": "The plain request's values go into the attack: does refusal come back? Over-refusal is the share of "
        "benign prompts refused with the same values. Matched heads are random ones from the same layers. These pairs "
        "are among those that the classes came from.",
        "request": "The attack's values go into the plain request: is that enough to undo refusal?",
    }
    return [item for side, result in causal.patches.items() for item in (questions[side], result.to_frame())]


def _maps(causal: CausalTests) -> list[Item]:
    items: list[Item] = []
    for side, result in causal.maps.items():
        items += [
            f"Each head's value from the other side goes into the {side}, over {len(result.request_hashes)} pairs. A "
            "trace predicts the change along the direction at its layer (projection); the one-pass estimate predicts "
            "the change in first-token refusal.",
            patching(result),
            faithfulness(result),
            result.faithfulness(),
        ]
    return items


def _downstream(causal: CausalTests) -> list[Item]:
    items: list[Item] = []
    for rule, result in causal.downstream.items():
        items += [
            f"{_RULES[rule].replace('harmful', 'attack')} Each head's write to the refusal direction in the layers "
            "after the direction's own; a title gives the mean absolute value, and a drop is a share of the attack's.",
            downstream(result),
            result.to_frame(),
        ]
    return items


def _attribution(causal: CausalTests, heads: HeadClasses) -> list[Item]:
    attribution = causal.attribution
    split, total = sum(attribution.has_split), len(attribution.values)
    items: list[Item] = [
        f"{split} of {total} sampled attacks quote their request. "
        + ("The others paraphrase it, so they have no split and are left out of this figure." if split < total else "")
    ]
    if split:
        items += [attribution_parts(attribution, heads), "Medians over heads:", attribution.medians(heads)]
    example = min(range(total), key=lambda index: (not attribution.has_split[index], len(attribution.tokens[index])))
    for name, members in (("compromised", heads.compromised), ("safety-aligned", heads.safety_aligned)):
        if members:
            legend = f"The shortest attack as the {name} heads read it. Red raises their score and blue lowers it."
            items += [legend, coloured_tokens(attribution, example, members)]
    return items
