import ctypes

from smokehouse.probes import driver_stub

from fixtures.small_stack import extension


def test_the_loader_takes_it_and_every_function_answers_34(tmp_path):
    names = [f"cuFunction{number}" for number in range(500)]
    (tmp_path / "stub.so").write_bytes(driver_stub.shared_object(names))
    stub = ctypes.CDLL(str(tmp_path / "stub.so"))
    assert {stub[name]() for name in names} == {34}
    assert not hasattr(stub, "cuOther")


def test_it_stands_in_for_the_drivers_functions_and_no_others(compiler, tmp_path):
    library = extension("_C", "_C::op", on_load="pause()")
    (tmp_path / "_C.so").write_bytes(library)
    (tmp_path / "cut.so").write_bytes(library[:-100])
    (tmp_path / "empty.so").touch()
    assert driver_stub.wanted_functions(tmp_path) == {"cuInit", "cuGetErrorString"}
