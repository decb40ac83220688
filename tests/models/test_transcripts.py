import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import torchcrowd
from torchcrowd import InputError, WordVote
from torchcrowd.models.transcripts import CROWD_WORDS
from torchcrowd.nn import TranscriptRaters

SCRIPTS = {
    "vietnamese": ("ma má mà mả mã mạ bàn bán bạn tôi tối tội", " "),
    "hindi": ("कल काल कील कुल मन मान मीन दिन दीन पानी", " "),
    "arabic": ("كَتَبَ كُتُب عِلْم عَلَم بَيْت وَلَد قَلَم مَلِك", " "),
    "chinese": ("妈 麻 马 骂 我 你 好 是 不 人 大 天", ""),
    "japanese": ("か が カ き ぎ ら 日 本 語 ん", ""),
    "thai": ("ก ก่ ก้ ข ม มี มี่ น นั ร", ""),
    "ipa": ("t tʰ tʼ a ã aː ə ŋ ʔ ɓ ǃ ḭ", ""),
}


def crowd(script, rates=(0.05, 0.1, 0.15, 0.3, 0.4, 1), items=60):
    rng = np.random.default_rng(0)
    vocabulary, space = SCRIPTS[script]
    vocabulary = vocabulary.split()
    rows, gold = [], {}
    for item in range(items):
        truth = rng.choice(vocabulary, 8)
        gold[item] = space.join(truth)
        for annotator, rate in enumerate(rates):
            slips = [rng.choice(vocabulary, rng.choice([0, 1, 1, 2])) for _ in truth]
            heard = [
                slip if rng.random() < rate else [word]
                for word, slip in zip(truth, slips, strict=True)
            ]
            rows.append((item, annotator, space.join(word for part in heard for word in part)))
    return pd.DataFrame(rows, columns=["item", "annotator", "label"]), pd.Series(gold)


def vote(*texts):
    answers = pd.DataFrame({"item": "u", "annotator": range(len(texts)), "label": texts})
    return WordVote().fit(answers).consensus_.iloc[0]


@pytest.mark.parametrize("script", SCRIPTS)
def test_any_script_is_recovered_with_its_marks_and_the_spammer_is_found(script):
    answers, gold = crowd(script)
    model = WordVote().fit(answers)
    best_alone = (answers.query("annotator == 0").set_index("item").label == gold).mean()
    assert (model.consensus_.label == gold).mean() > max(best_alone, 0.75)
    raters = model.audit().annotators
    assert raters.accuracy.is_monotonic_decreasing
    assert raters.accuracy[5] < 0.4


def test_it_beats_rover():
    from crowdkit.aggregation import ROVER

    answers, gold = crowd("hindi")
    theirs = ROVER(str.split, " ".join).fit_predict(
        answers.set_axis(["task", "worker", "text"], axis=1)
    )
    assert (WordVote().fit_predict(answers) == gold).mean() > (theirs == gold).mean() + 0.05


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["a cat sat on", "the cat sad on", "the bat sat on it"], "the cat sat on"),
        (["Well, I don’t.", "well i don't", "Well, I don’t."], "Well, I don’t."),
        (
            ["我用iPhone 打电话。", "我用iPhone 打电画。", "他用iPhone 打电话。"],
            "我用iPhone 打电话。",
        ),
        (["ˈtʰa˥˩ma", "ˈta˥˩mã", "ˈtʰa˥˩nã"], "ˈtʰa˥˩mã"),
        (["ǃxóõ ka' ba:", "ǃxóõ ka ba:", "ǃxoõ ka' ba:"], "ǃxóõ ka' ba:"),
        (["«oui» (dit-il)"], "«oui» (dit-il)"),
        (["?", "...", "no idea"], "no idea"),
    ],
)
def test_the_vote_on_each_word_keeps_what_was_typed(texts, expected):
    assert vote(*texts).label == expected


def test_words_in_doubt_are_marked_with_their_rivals():
    split = vote("the old cat", "the old bat", "the old cat", "the old bat")
    assert split.marked == "the old {cat|bat}"
    assert vote("我们去", "我门去").marked in ("我{们|门}去", "我{门|们}去")
    assert (
        split.confidence
        < vote("the old cat").confidence + 0.1
        < vote(*["the old cat"] * 4).confidence + 0.1
    )


def test_one_word_among_sentences_is_not_pieced_together_from_letters():
    words = ["hello", "goodbye", "morning"]
    labels = [*words, *["it is late"] * 3]
    answers = pd.DataFrame({"item": list("uuuvvv"), "annotator": [1, 2, 3] * 2, "label": labels})
    assert WordVote().fit_predict(answers)["u"] in words


def test_the_m_step_is_where_autograd_stops():
    annotator, wrong, words = np.array([0, 0, 1]), np.array([1.0, 3, 7]), np.array([10.0, 20, 12])
    raters = TranscriptRaters(2)
    raters.update(annotator, wrong, words)
    prior = (
        np.r_[annotator, 0, 1],
        np.r_[wrong, [CROWD_WORDS * 12 / 46] * 2],
        np.r_[words, [CROWD_WORDS] * 2],
    )
    likelihood = raters(*map(torch.tensor, prior))
    likelihood.sum().backward()
    assert raters.skill.grad.abs().max() < 1e-9
    right = expit(raters.skill[0].item())
    assert likelihood[0].item() == pytest.approx(np.log(right**9 * (1 - right)))


def test_agreement_is_krippendorffs():
    import krippendorff

    rng = np.random.default_rng(0)
    truth, noise = rng.integers(5, size=400), rng.integers(5, size=(3, 400))
    wide = np.where(rng.random((3, 400)) < 0.5, truth, noise)
    answers = pd.DataFrame(wide).rename_axis("annotator").melt(var_name="item", ignore_index=False)
    found = WordVote().fit(answers.reset_index()).audit().agreement["krippendorff_alpha"]
    expected = krippendorff.alpha(wide, level_of_measurement="nominal")
    assert found["value"] == pytest.approx(expected, abs=0.002)
    assert found["low"] < expected < found["high"]


def test_the_command_reads_any_layout_scores_gold_and_keeps_anchors(tmp_path):
    answers, gold = crowd("vietnamese", items=20)
    gold = gold.rename_axis("item").rename("label")
    gold.to_csv(tmp_path / "gold.csv")
    pd.DataFrame({"item": [0], "label": ["Xin chào!"]}).to_csv(
        tmp_path / "anchors.csv", index=False
    )
    answers.pivot(index="item", columns="annotator", values="label").add_prefix("t").to_csv(
        tmp_path / "wide.csv"
    )
    known = {name: tmp_path / f"{name}.csv" for name in ("gold", "anchors")}
    torchcrowd.run(
        "aggregate", labels=tmp_path / "wide.csv", scale="text", out=tmp_path / "out", **known
    )
    found = pd.read_csv(tmp_path / "out/consensus.csv").label
    assert found[0] == "Xin chào!"
    assert found.tolist() == WordVote().fit_predict(answers, anchors={0: "Xin chào!"}).tolist()
    scored = json.loads((tmp_path / "out/metrics.json").read_text())["gold"]
    assert scored["items"] == 19
    assert scored["scores"]["word_error"]["value"] < scored["plain"]["word_error"]["value"]


@pytest.mark.parametrize(
    ("words", "message"),
    [(5001, r"row 3 \(rater ben\), the transcript has over 5,000 words"), (100_000, "too long")],
)
def test_a_huge_transcript_is_refused(tmp_path, words, message):
    (tmp_path / "a.csv").write_text(f"item,annotator,label\nu,ann,a b\nu,ben,{'word ' * words}\n")
    with pytest.raises(InputError, match=message):
        torchcrowd.run("aggregate", labels=tmp_path / "a.csv", scale="text", out=tmp_path / "out")
