import pytest
import torch

from bwkernels.bench.shape_list import builtin_suite, read_shapes
from bwkernels.bench.shapes import Shape, grid, parse_sizes


def read(tmp_path, content):
    file = tmp_path / "shapes.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_shapes(file)


def test_the_suite_has_33_aligned_shapes_and_3_unaligned():
    suite = builtin_suite()
    assert len(suite) == 36
    assert [shape.group for shape in suite if not shape.aligned] == ["unaligned"] * 3
    assert suite[4] == Shape(8192, 6144, 4096, "nt", "prefill", "Llama 3 8B qkv")


@pytest.mark.parametrize(
    "content",
    [
        "m,n,k\n1,4096,512\n16,8,64\n",
        "M;N;K\r\n1;4096;512\r\n16;8;64",
        "m,n,k\r1,4096,512\r16,8,64\r",
        "\ufeffk\tm\tn\n512\t1\t4096\n64\t16\t8\n",
        "m | n | k\n1 | 4096 | 512\n16 | 8 | 64\n",
        "m   n    k\n1 4096 512\n16   8  64\n",
        "Sizes of m n k, for our model\n\nm,n,k\n\n1,4096,512\n,,\n16,8,64\n\n",
        "sep=;\nTitle;;;\n;m;n;k\n;1;4096;512\n;16;8;64\n",
        '"m", "n", "k", "note"\n1, "4,096", 512, "a, b"\n16, 8, 64,\n',
        "m;n;k\n1,0;4.096;512,00\n16;8;64\n",
        "m,n,k\n1.0,4 096,512.0\n# 7,7,7\n16,8,64\n",
        "# m,n,k\n1,4096,512\n16,8,64\n",
        "#,m,n,k\n1,1,4096,512\n2,16,8,64\n",
        "m,n,k,layout\n1,4096,512,NT\nm,n,k,layout\n16,8,64,\n",
        "1,4096,512\n16,8,64\n",
        "note,m,n,k\n,1,4\u00a0096,512\n,16,8,64\nTotal,17,4104,576\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == [Shape(1, 4096, 512), Shape(16, 8, 64)]


def test_labels_and_layouts_are_kept(tmp_path):
    shapes = read(tmp_path, "Name,Group,M,N,K,Layout\nqkv,decode,1,2,3,tn\n")
    assert shapes == [Shape(1, 2, 3, "tn", "decode", "qkv")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no line names the columns"),
        ("rows,columns,depth\n1,2,3\n", "no line names the columns"),
        ("m,n,k\n", "no shapes"),
        ("m,n,k,M\n1,2,3,4\n", "line 1 names the column m twice"),
        ("m,n,k\n1,2,3\n1,2\n", "line 3: k must be a whole number"),
        ("m,n,k\n1,4,096,512\n", "line 2: 4 values stand under 3 columns"),
        ("m,n,k\n1.5,2,3\n", "line 2: m must be a whole number such as 4096, got '1.5'"),
        ("m,n,k\n4.10E+03,2,3\n", "m must be a whole number"),
        ("m,n,k\n#REF!,2,3\n", "got '#REF!'"),
        ("m,n,k\n-1,2,3\n", "m must be a whole number"),
        ("m,n,k\n0,2,3\n", "m must be from 1"),
        ("m;n;k\n1.000;2;3\n", "could mean two sizes"),
        ("m,n,k,layout\n1,2,3,row\n", "layout must be one of"),
        ("m,n,k\n1,2,3\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_list_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("7", [7]),
        ("256:1024:256", [256, 512, 768, 1024]),
        ("1:20:x4, 16,3", [1, 4, 16, 3]),
    ],
)
def test_ranges_include_their_ends(text, sizes):
    assert parse_sizes(text) == sizes


@pytest.mark.parametrize("text", ["", "0", "8:4:1", "1:8:x1", "1:8:0", "1:8", "4k", "-1"])
def test_a_bad_range_is_refused(text):
    with pytest.raises(ValueError, match=repr(text)):
        parse_sizes(text)


def test_a_grid_varies_m_first():
    assert grid([1, 2], [3], [4, 5], ["nn"]) == [
        Shape(m, 3, k, "nn") for m, k in [(1, 4), (2, 4), (1, 5), (2, 5)]
    ]


def test_a_t_makes_that_operand_a_transposed_view():
    a, b = Shape(2, 3, 5, "nt").operands(torch.float16, "cpu")
    assert (a.shape, a.stride(), b.shape, b.stride()) == ((2, 5), (5, 1), (5, 3), (1, 5))
    a, b = Shape(2, 3, 5, "tn").operands(torch.float16, "cpu")
    assert (a.shape, a.stride(), b.shape, b.stride()) == ((2, 5), (1, 2), (5, 3), (3, 1))
