import pytest
import torch
from torch import nn

import firesteel
from firesteel._stats import recording
from oracle import assert_same

factors = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.linear(x).tanh()


def note_factor(graph, factor):
    factors.append(factor)


def model():
    return nn.Sequential(nn.Sequential(Block(), Block(), Block()), nn.LayerNorm(8))


def test_blocks_share_one_compilation_and_keep_their_keys():
    net, x = model(), torch.randn(4, 8)
    keys, expected = list(net.state_dict()), net(x)
    config = {
        "targets": {"by_name": ["0.?", "1"], "by_type": ["test_apply.Block"]},
        "options": {"fullgraph": True},
    }
    assert firesteel.apply(net, config) == ["0.0", "0.1", "0.2", "1"]
    with recording() as graphs:
        assert_same(net(x), expected)
    assert len(graphs) == 2
    assert list(net.state_dict()) == keys
    assert firesteel.apply(net, config) == []


def test_the_root_is_the_default_and_compiled_modules_are_skipped():
    net = model()
    net[0][1] = torch.compile(net[0][1], backend="eager")
    assert firesteel.apply(net, {"targets": {"by_type": Block}, "options": {"disable": True}}) == []
    assert firesteel.apply(net, {"targets": {"by_type": Block}}) == ["0.0", "0.2"]
    assert firesteel.apply(model(), {}) == [""]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_yaml_file_with_a_pass_that_takes_arguments(tmp_path, encoding):
    lines = [
        "# größe",
        "targets:",
        "  by_name: 0.0.linear",
        "passes:",
        "  joint:",
        "    - timestep_flip",
        "    - test_apply.note_factor: {factor: 3}",
    ]
    path = tmp_path / "config.yaml"
    path.write_bytes("\r\n".join(lines).encode(encoding))
    net = model()
    factors.clear()
    assert firesteel.apply(net, path) == ["0.0.linear"]
    net(torch.randn(4, 8))
    assert factors == [3]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("targets: {by_name: ['0.0', blocks.*]}", r"'blocks\.\*' matches no module"),
        ("targets: {by_name: [0.1]}", "Put it in quotes"),
        ("targets: {by_type: [torch.nn.Linnear]}", r"torch\.nn\.Linnear"),
        ("# nothing", "it is empty"),
        ("target: {}", "'target'. The nearest is 'targets'"),
        ("options: {fullgraph: 'no'}", "'fullgraph' is true or false"),
        ("options: {cuda_graph: false}", "nearest is 'cuda_graphs'"),
        ("options: {mode: fast}", "no mode 'fast'"),
        ("passes: {post_grad: [timestep_flip]}", "no stage 'post_grad'"),
        ("passes: {joint: [timestep_flop]}", "nearest is 'timestep_flip'"),
        ("passes: {joint: [{name: test_apply.note_factor, args: {size: 1}}]}", "'size'"),
        ("options: {}\noptions: {}", "line 2: the key 'options' stands twice"),
        ("options: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        pytest.param("[" * 5000, "nested more than", id="deep"),
        pytest.param("#" * 300_000, "longer than", id="long"),
    ],
)
def test_a_bad_configuration_is_named_and_changes_nothing(tmp_path, text, told):
    path, net = tmp_path / "config.yaml", model()
    path.write_text(text)
    with pytest.raises(ValueError, match=told):
        firesteel.apply(net, path)
    assert all(module._compiled_call_impl is None for module in net.modules())
