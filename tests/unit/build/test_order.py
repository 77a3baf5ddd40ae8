"""How wheels are grouped into spliced layers."""

from imagebuild.build.order import stack_order
from imagebuild.model.locked import LockedFile
from imagebuild.model.sizes import MIB
from imagebuild.model.steps import Layer, LayerKind

PYTHON = Layer("python", LayerKind.PYTHON, (LockedFile("python", "3", "p", "0", 1),))


def order(**sizes):
    wheels = tuple(LockedFile(name, "1", name, name, size) for name, size in sizes.items())
    return stack_order([PYTHON, Layer("packages", LayerKind.PACKAGES, wheels)])


def test_one_more_small_wheel_changes_one_layer_and_its_bytecode():
    sizes = {"torch": 800 * MIB, "numpy": 16 * MIB, **{f"p{n}": 1000 for n in range(200)}}
    before, after = order(**sizes), order(**sizes, tqdm=1000)

    assert [layer.name for layer in after.below] == ["python", "wheel-torch"]
    assert len(set(after.layers) - set(before.layers)) == 1
    assert len(set(after.bytecode) - set(before.bytecode)) == 1


def test_every_wheel_is_in_one_layer_and_their_number_is_bounded():
    many = order(**{f"p{n}": n * MIB // 10 for n in range(1100)})

    assert len([file for layer in many.layers for file in layer.files]) == 1101
    assert len(many.layers) + len(many.bytecode) <= 68
