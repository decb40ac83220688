"""What can be checked of Windows elsewhere: its paths, by their own rules."""

import ntpath
from pathlib import PureWindowsPath

from pympi.Elan import Eaf

from torchcrowd.data.annotations import elan
from torchcrowd.data.annotations.marks import Export
from torchcrowd.data.annotations.writing import _stems


def test_recordings_on_several_drives_are_exported_under_a_folder_each():
    names = [r"C:\field\a.wav", r"D:\field\a.wav", r"\\nas\birds\a.wav"]
    assert list(_stems(list(map(PureWindowsPath, names))).values()) == [
        "C/field/a",
        "D/field/a",
        "nas_birds/a",
    ]
    assert list(
        _stems([PureWindowsPath(r"C:\x\a.wav"), PureWindowsPath(r"C:\x\y\b.wav")]).values()
    ) == ["a", "y/b"]


def test_elan_links_a_recording_on_another_drive_by_its_full_path(tmp_path, monkeypatch):
    class OnDriveD(type(tmp_path)):
        drive = "D:"

        def as_uri(self):
            return "file:///D:/a.wav"

    monkeypatch.setattr(elan.os.path, "relpath", lambda *_: ntpath.relpath(r"D:\a.wav", "C:\\"))
    span = {"start": 0.0, "end": 1.0, "label": "a", "channel": 0, "score": 1.0, "high_hz": 0}
    elan.write(Export([span], OnDriveD("a.wav"), tmp_path / "a.eaf", tmp_path))
    monkeypatch.undo()
    (link,) = Eaf(tmp_path / "a.eaf").media_descriptors
    assert link["MEDIA_URL"] == "file:///D:/a.wav" and not link.get("RELATIVE_MEDIA_URL")
