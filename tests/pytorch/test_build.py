"""What the build and its checks must notice, on small projects made here."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.skipif(shutil.which("clang++-22") is None, reason="needs `make compile-alone`")
@pytest.mark.parametrize(
    ("second", "header", "complaint"),
    [
        ('#include "core/a.hpp"\nA second;', "#include <map>\nusing A = std::map<int, int>;", ""),
        ("std::map<int, int> second;", "#include <map>\nusing A = int;", "1 of 2 files"),
        ("A second;", "using A = int;", "1 of 2 files"),
        ("int second;", "using A = std::map<int, int>;", "header"),
    ],
)
def test_a_file_that_leans_on_its_neighbour_is_found(tmp_path, second, header, complaint):
    unity = tmp_path / "build/Unity/unity_0_cxx.cxx"
    command = {"file": str(unity), "command": f"c++ -I{tmp_path} -c {unity}"}
    files = {
        "core/a.hpp": header,
        "core/first.cpp": '#include <map>\n#include "core/a.hpp"\nA first;',
        "core/second.cpp": second,
        unity: "".join(f'#include "{tmp_path}/core/{name}.cpp"\n' for name in ("first", "second")),
        "build/compile_commands.json": json.dumps([command]),
    }
    write(tmp_path, files)
    words = [ROOT / "scripts/compile-alone", tmp_path / "build", "--root", tmp_path]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode != 0) == bool(complaint), done.stderr
    assert complaint in done.stderr


@pytest.mark.parametrize(("major", "wheel"), [(12, "cublas"), (13, "cu13")])
def test_cublas_is_found_in_a_wheel(tmp_path, major, wheel):
    project = f"""cmake_minimum_required(VERSION 3.22)
        project(probe NONE)
        set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH OFF)
        set(CMAKE_FIND_USE_CMAKE_SYSTEM_PATH OFF)
        set(CUDAToolkit_VERSION_MAJOR {major})
        include({ROOT}/cmake/NvidiaLibrary.cmake)
        tp_plan_import_nvidia_library(CUBLAS::CUBLAS cublas {major})
        get_target_property(place CUBLAS::CUBLAS IMPORTED_LOCATION)
        message(STATUS "${{place}}")"""
    library = f"nvidia/{wheel}/lib/libcublas.so.{major}"
    files = {"nvidia/__init__.py": "", library: "", f"nvidia/{wheel}/include/cublas.h": ""}
    write(tmp_path, files | {"CMakeLists.txt": project})
    words = ["cmake", "-GNinja", "-B", tmp_path / "build", tmp_path]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert str(tmp_path / library) in done.stdout, done.stderr
