//! C and C++ programs, built against the unpacked tarball.

use std::env;
use std::path::Path;
use std::process::Command;

use crate::builds::{shell, shipped};
use crate::packages::unpacked;
use crate::{greeting, output, rig, run};

/// Builds an example with each build system, and runs its shared and its static program together.
fn builds_and_greets(variable: &str, compiler: &Path, language: &str) {
    let (prefix, folder) = (unpacked(), tempfile::tempdir().unwrap());
    let folder = folder.path();
    std::os::unix::fs::symlink(shipped().home.join("examples"), folder.join("examples")).unwrap();
    let inherited = env::var_os("PATH").unwrap();
    let path = env::join_paths(
        [rig("cmake", "")]
            .into_iter()
            .chain(env::split_paths(&inherited)),
    );
    let flags = "-O3 -Wall -Wextra -Werror";

    for (script, programs) in shipped().compiling.iter().zip([".", "build"]) {
        let mut script = script.replace("cc -O3", &format!(r#""${variable}" {flags}"#));
        if language == "C++" {
            script = script
                .replace("examples/c", "examples/cpp")
                .replace("hello.c", "hello.cpp");
        }
        let mut sh = shell(folder, &script);
        sh.env("PREFIX", prefix).env("PATH", path.as_ref().unwrap());
        output(
            sh.env(variable, compiler)
                .envs([("CFLAGS", flags), ("CXXFLAGS", flags)]),
        );

        let [shared, whole] =
            ["hello", "hello_static"].map(|name| folder.join(programs).join(name));
        let describe = |file| {
            output(
                Command::new("readelf")
                    .args(["-d", "-p", ".comment"])
                    .arg(file),
            )
        };
        assert!(describe(&shared).contains("[libmemlane.so.1]"));
        assert!(!describe(&whole).contains("libmemlane.so"));
        let is_clang = compiler.to_string_lossy().contains("clang");
        assert_eq!(describe(&shared).contains("clang version"), is_clang);
        let heard = greeting(
            &mut run(&shared),
            run(&whole).env("MEMLANE_PLUGIN_PATH", prefix.join("lib/memlane")),
        );
        assert_eq!(heard, format!("Hello from {language}"));
    }
}

#[test]
#[ignore = "rig: git, cmake"]
fn gcc_builds_c_and_cpp_with_pkg_config_and_cmake_shared_and_static() {
    builds_and_greets("CC", Path::new("gcc"), "C");
    builds_and_greets("CXX", Path::new("g++"), "C++");
}

#[test]
#[ignore = "rig: git, cmake, clang"]
fn clang_builds_c_and_cpp_with_pkg_config_and_cmake_shared_and_static() {
    builds_and_greets("CC", &rig("clang", "clang"), "C");
    builds_and_greets("CXX", &rig("clang", "clang++"), "C++");
}

#[test]
#[ignore = "rig: git, cmake"]
fn cmake_finds_the_headers_when_it_reaches_lib_through_a_link() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"ln -s "$PREFIX/lib" lib
        "$CMAKE" -S "$EXAMPLE" -B build -DCMAKE_PREFIX_PATH="$PWD"
        "$CMAKE" --build build --target hello"#;
    let mut sh = shell(folder.path(), script);
    sh.env("PREFIX", unpacked())
        .env("CMAKE", rig("cmake", "cmake"));
    output(sh.env("EXAMPLE", shipped().home.join("examples/c")));
}
