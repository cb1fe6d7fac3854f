//! Every config that the project shows is a valid one.

use std::path::{Path, PathBuf};

use lameduck::config::{Config, Trust};

use crate::sandbox::Sandbox;

fn files(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let all = entries.flat_map(|path| if path.is_dir() { files(&path, ending) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|other| other == ending)).collect()
}

fn assert_valid(examples: Vec<(PathBuf, String)>) {
    assert!(!examples.is_empty());
    let problem = |(source, text): (PathBuf, String)| {
        let error = Config::read(&Sandbox::new(text).path("config.toml"), Trust::Person).err()?;
        Some(format!("{}: {error:#}", source.display()))
    };
    assert_eq!(examples.into_iter().filter_map(problem).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn the_example_configs_are_valid() {
    let read = |path: PathBuf| (path.clone(), std::fs::read_to_string(path).unwrap());
    assert_valid(files(Path::new("config"), "toml").into_iter().map(read).collect());
}

#[test]
fn the_configs_in_the_docs_are_valid() {
    let blocks = |path: PathBuf| {
        let page = std::fs::read_to_string(&path).unwrap();
        let blocks = page.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned());
        blocks.map(|block| (path.clone(), block)).collect::<Vec<_>>()
    };
    assert_valid(files(Path::new("docs"), "md").into_iter().chain(["README.md".into()]).flat_map(blocks).collect());
}
