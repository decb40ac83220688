"""The names that people give their columns, most specific first."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache

Names = Iterable[str | None]  # None is a flag that was not given, or a column that was not found

# fmt: off
CLEAR_ITEM = (
    "item", "itemid", "task", "taskid", "stimulus", "clip", "clipid", "utterance", "utteranceid",
    "recording", "recordingid", "sample", "sampleid", "question", "questionid", "file", "filename",
    "fileid", "ratingstimulus", "stimuli",
)
VAGUE_ITEM = ("id", "name")
ITEM = CLEAR_ITEM + VAGUE_ITEM
INDEX = ("", "Unnamed: 0", "...1")  # what R and pandas write above row names
ANNOTATOR = (
    "annotator", "annotatorid", "rater", "raterid", "worker", "workerid", "judge", "judgeid",
    "listener", "listenerid", "coder", "labeler", "labeller", "observer", "performer",
    "transcriber",
    "sessionuuid", "participantprivateid", "assignment:workerid",  # webMUSHRA, Gorilla, Toloka
)
MUSHRA_SCORE = "ratingscore"  # webMUSHRA's slider, from 0 to 100
LABEL = (
    "label", "rating", "answer", "response", "annotation", "class", "category", "grade", "score",
    "vote", "value", MUSHRA_SCORE, "stimulirating",
)
GOLD = ("gold", "truth", "truelabel")
ANSWER = GOLD + LABEL
# The two items of a comparison, which of them was preferred, and whether neither was.
SIDES = (("left", "right"), ("clipleft", "clipright"), ("itema", "itemb"), ("winner", "loser"))
CHOICE = ("label", "winner", "choice", "chosen", "preferred", "preference", *LABEL)
TIE = ("tie", "tied", "istie", "draw")
PATH = ("path", "filepath", "audiopath", "audio", "wav", "file", "filename")
HEADINGS = ITEM + ANNOTATOR + ANSWER + PATH
GROUP = ("group",)
# Whose recording it is. In a table of ratings, the participants may be the listeners instead.
_SOURCES = ("speaker", "spk", "talker", "patient", "individual", "actor", "singer")
_ENDINGS = ("", "id", "name", "code", "no", "number")
PARTICIPANT = tuple(name + end for name in ("subject", "participant") for end in _ENDINGS)
SPEAKER = (*(name + end for name in _SOURCES for end in _ENDINGS), "groupid", *PARTICIPANT)
SPLIT = ("split", "datasplit", "partition", "traintest", "istest", "istrain")
FOLD = ("fold", "foldid", "cvfold", "kfold")
COUNTER = ("no", "nr", "serial", "order")  # of rows, unless it names a measurement

TRAIT = ("trait", "dimension", "attribute", "aspect", "criterion")
TOTAL = (
    "total", "totals", "sum", "n", "count", "votes", "totalvotes", "nvotes", "numvotes", "nraters",
    "numraters",
)
# What tells a rater's retests apart.
OCCASION = (
    "session", "sessionid", "repeat", "repetition", "rep", "retest", "round", "pass", "occasion",
    "attempt",
)

# What survey and annotation tools record beside the answers.
RESPONDENT = ("responseid", "respondent", "respondentid", "recordid", "prolificpid", "username")
TIMING = (
    "timestamp", "startdate", "enddate", "recordeddate", "completiontime", "lastmodifiedtime",
    "createdat", "updatedat", "leadtime", "annotationid", "duration(inseconds)", "rt",
    "reactiontime", "responsetime", "ratingtime", "timeelapsed", "trialindex", "eventindex",
)
SITTING = (
    *TIMING, "progress", "finished", "ipaddress", "email", "emailaddress", "recipientemail",
    "recipientfirstname", "recipientlastname", "externalreference", "locationlatitude",
    "locationlongitude", "distributionchannel", "userlanguage", "redcapeventname",
    "redcaprepeatinstrument", "redcaprepeatinstance", "redcapsurveyidentifier",
    "redcapdataaccessgroup",
)
PERSONAL = (
    "id", "name", "age", "sex", "gender", "consent", "status", "duration", "score", "totalscore",
)
# fmt: on

# In a manifest, `score` or `value` is more likely a measurement.
MANIFEST_LABEL = ("label", "class", "category", "annotation", "commonname", "eventlabel")

# Columns beside raters or features that are plainly neither.
REMARKS = ("note", "notes", "comment", "comments", "remark", "remarks", "path")
BOOKKEEPING = (*GROUP, *REMARKS, *SPLIT, *FOLD, "session", "repeat", "retest", "start", "end")


@lru_cache(maxsize=1 << 16)
def name_key(name: str) -> str:
    """`Worker ID`, `worker_id` and `workerid` are one name, as are `Start (s)` and `start`."""
    return re.sub(r"[\s_.\-]+|\(s\)$", "", unicodedata.normalize("NFC", name)).casefold()


def find(columns: Collection[str], usual: Names) -> str | None:
    """The column that has the earliest of the `usual` names. An exact spelling comes first."""
    for name in usual:
        if found := among(columns, [name]):
            return name if name in found else found[0]
    return None


def among(columns: Iterable[str], usual: Names) -> list[str]:
    """The columns that have one of the `usual` names."""
    keys = {name_key(name) for name in usual if name is not None}
    return [column for column in columns if name_key(column) in keys]


def without(columns: Collection[str], usual: Names) -> list[str]:
    unwanted = set(among(columns, usual))
    return [column for column in columns if column not in unwanted]


def is_vague(name: str) -> bool:
    """Whether a column of this name holds row numbers as often as ids."""
    return name in INDEX or name_key(name) in VAGUE_ITEM
