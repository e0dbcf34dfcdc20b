"""WebDataset shards, and formats of a user's own. tests/trainers reads shards that `webdataset` wrote."""

import gzip
import io
import json
import tarfile
import zipfile

import pytest
from format_reading import allocating_at_most, records
from helpers import items, placed

import raydata_stats as rs
from raydata_stats.formats import tar
from raydata_stats.formats.custom import CustomFormat
from raydata_stats.formats.file import File

DAMAGE = {"error": "DataLossError"}


def archive(*members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.PAX_FORMAT) as writer:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
            else:
                info.type, info.linkname = (tarfile.LNKTYPE, content) if content else (tarfile.DIRTYPE, "")
            writer.addfile(info, io.BytesIO(content) if isinstance(content, bytes) else None)
    return file.getvalue()


def shard(numbers):
    return archive(
        *((f"{n:03}.{kind}", b"%d" % n * size) for n in numbers for kind, size in (("bin", 300), ("cls", 1)))
    )


def labels(dataset):
    return [each if each == DAMAGE else int(each["cls"]) for each in items(iter(placed(dataset)))]


def test_members_are_grouped_by_the_name_before_the_first_dot(write, any_read_size):
    long = "é" * 80
    members = [
        ("d.1", None),
        ("d.1/a.JPG", b"j"),
        ("d.1/._a.JPG", b"mac"),
        ("d.1/a.seg.png", b""),
        ("README", b"r"),
    ]
    path = write(archive(*members, ("__meta__/x.json", b"m"), (f"{long}.txt", b"t")))
    assert list(placed(rs.TarDataset(path))) == [
        {"__key__": "d.1/a", "jpg": b"j", "seg.png": b""},
        {"__key__": long, "txt": b"t"},
    ]


def test_ranges_shards_compression_and_joined_archives(write, tmp_path):
    write(shard([0, 1]), "s-08.tar"), write(shard([2]) + shard([3]), "s-09.tar"), write(shard([]), "s-10.tar")
    assert labels(rs.TarDataset(tmp_path / "s-{08..10}.tar")) == [0, 1, 2, 3]
    assert labels(rs.TarDataset(tmp_path / "s-{08..10}.tar", shard=(2, 1))) == [2, 3]
    assert labels(rs.TarDataset(write(gzip.compress(shard([4])), "a.tgz"))) == [4]
    with pytest.raises(rs.errors.DataLossError, match="compression_type='GZIP'"):
        list(placed(rs.TarDataset(write(gzip.compress(shard([4])), "a.tar"))))


@pytest.mark.parametrize("size", [0, 100, 4096, 4096 + 100, 4096 + 512, 4096 + 600, 5120, 6144])
def test_a_cut_anywhere_is_an_error_and_no_part_of_a_sample_arrives(write, size):
    whole = [0, 1] if size >= 4608 else [0] if size >= 4096 else []
    assert labels(rs.TarDataset(write(shard(range(3))[:size]))) == [*whole, DAMAGE]


def test_damage_links_and_repeats_are_errors(write):
    content = bytearray(shard(range(3)))
    content[4096 + 5] ^= 1
    assert labels(rs.TarDataset(write(bytes(content)))) == [0, DAMAGE]
    members = [("a.cls", b"1"), ("b.cls", "a.cls"), ("c.cls", b"2"), ("c.cls", b"2"), ("d.cls", b"3")]
    assert labels(rs.TarDataset(write(archive(*members)))) == [1, DAMAGE, DAMAGE, 3]
    with pytest.raises(rs.errors.DataLossError, match="do not lie together"):
        list(placed(rs.TarDataset(write(archive(("a.x", b""), ("b.x", b""), ("a.y", b""))))))
    assert labels(rs.TarDataset(write(shard([0, 1]) + shard([0, 1])))) == [0, 1, 0, 1]


def numbers_in(file):
    for line in io.TextIOWrapper(file, encoding="utf-8"):
        yield {"cls": line} if line.strip().isdecimal() else rs.errors.DataLossError(f"{line!r} is no number")


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("kind", ["Tar", "File"])
def test_they_resume_anywhere_with_exact_counts(stats, write, monkeypatch, kind, suffix):
    monkeypatch.setattr(tar, "_PIECE_BYTES", 5000)
    contents = [
        shard(range(n, n + 5)) if kind == "Tar" else b"%d\n%d\n%d\n%d\n%d\n" % (*range(n, n + 5),)
        for n in (0, 5)
    ]
    paths = [
        write(gzip.compress(each) if suffix else each, f"{n}{suffix}") for n, each in enumerate(contents)
    ]
    found, state = [], None
    for _ in range(11):
        dataset = rs.TarDataset(paths) if kind == "Tar" else rs.FileDataset(paths, numbers_in)
        with iter(placed(dataset, chunk=2)) as iterator:
            stats.subscribe(iterator)
            if state:
                iterator.load_state_dict(state)
            found += [int(each["cls"]) for each in items(iterator, 1)]
            state = json.loads(json.dumps(iterator.state_dict()))
    assert found == list(range(10))
    assert stats.snapshot().counters[f"/tensorflow/{kind}"] == {
        "records_read": 10,
        "bytes_read": 20480 if kind == "Tar" else 20,
    }


def test_an_own_format_reports_damage_and_goes_on(write, placement):
    def failing(file):
        yield {"cls": 1}
        raise rs.errors.DataLossError("cut")

    def lines(file):
        return (
            {"cls": line} if line.strip().isdigit() else rs.errors.DataLossError("no number") for line in file
        )

    paths = [write("1\nx\n2\n", "a"), write("3\n", "b")]
    read = [items(iter(placed(rs.FileDataset(paths, each), placement))) for each in (lines, failing)]
    assert [[each.get("cls", "error") for each in found] for found in read] == [
        ["1\n", "error", "2\n", "3\n"],
        [1, "error", 1, "error"],
    ]


def test_an_own_format_may_seek_and_is_sharded(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as writer:
        for number in range(4):
            writer.writestr(f"{number}", f"{number}")

    def members(file):
        with zipfile.ZipFile(file) as reader:
            yield from ({"cls": reader.read(name), "file": file.name} for name in reader.namelist())

    assert labels(rs.FileDataset(tmp_path, members, shard=(2, 1))) == [1, 3]
    assert next(iter(placed(rs.FileDataset(tmp_path, members))))["file"] == str(tmp_path / "a.zip")


def header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize("kind", [b"L", b"K", b"x", b"g"])
def test_a_huge_extended_header_is_refused_unread(kind, write):
    path = write(gzip.compress(header("a", 1 << 29, kind)) + gzip.compress(b"a" * (1 << 22)) * 128, "a.tgz")
    with allocating_at_most(8 << 20), pytest.raises(rs.errors.DataLossError, match="headers are past"):
        records(tar.TarFormat(), path)


def test_an_endless_chain_of_extended_headers_is_refused(write):
    with pytest.raises(rs.errors.DataLossError, match="headers"):
        records(tar.TarFormat(), write((header("a", 1, b"L") + b"a".ljust(512, b"\0")) * 5000))


def test_the_limit_is_on_a_whole_sample(write, monkeypatch):
    monkeypatch.setattr(tar.limits, "MAX_RECORD_BYTES", 1000)
    members = [("a.cls", b"1"), ("README", bytes(2000)), *((f"b.{n}", bytes(400)) for n in range(3))]
    with iter(placed(rs.TarDataset(write(archive(*members))))) as iterator:
        assert next(iterator)["cls"] == b"1"
        with pytest.raises(rs.errors.DataLossError, match=r"with 'b\.2', a sample is past the limit"):
            next(iterator)


def test_an_own_format_that_gives_another_order_is_not_resumed(write):
    starts = iter([0, 7])

    def rotated(file):
        lines, start = file.read().split(), next(starts)
        return ({"line": line} for line in lines[start:] + lines[:start])

    format, path = CustomFormat(rotated), write("\n".join(map(str, range(20))))
    cursor = next(format.read(File(path))).cursor
    with pytest.raises(rs.errors.DataLossError, match="gave fewer or other records"):
        list(format.read(File(path), json.loads(json.dumps(cursor))))
