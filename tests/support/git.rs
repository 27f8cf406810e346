//! A real Git repository, as its other users see it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use tempfile::TempDir;

/// Runs Git with none of the developer's settings.
pub fn try_git(folder: &Path, args: &[&str]) -> Output {
    let mut command = Command::new("git");
    command.args(["-c", "safe.directory=*", "-c", "user.name=A colleague", "-c", "user.email=colleague@fleetup.test"]);
    command.args(args).current_dir(folder).env("GIT_CONFIG_GLOBAL", "/dev/null").output().unwrap()
}

pub fn git(folder: &Path, args: &[&str]) -> String {
    let output = try_git(folder, args);
    assert!(output.status.success(), "git {args:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A bare repository with the branch `main`, and a colleague's checkout of it.
pub struct Repository {
    /// The bare repository's folder.
    pub path: PathBuf,
    pub checkout: PathBuf,
    _folder: TempDir,
}

impl Repository {
    pub fn create() -> Self {
        let folder = TempDir::new().unwrap();
        git(folder.path(), &["init", "--bare", "--initial-branch=main", "corp/fleet.git"]);
        git(folder.path(), &["clone", "corp/fleet.git", "checkout"]);
        let repository = Self {
            path: folder.path().join("corp/fleet.git"),
            checkout: folder.path().join("checkout"),
            _folder: folder,
        };
        git(&repository.checkout, &["checkout", "-B", "main"]);
        git(&repository.checkout, &["commit", "--allow-empty", "-m", "Begin"]);
        git(&repository.checkout, &["push", "origin", "main"]);
        repository
    }

    /// A repository that a server keeps in `path`, and serves at `url`.
    pub fn on_server(path: PathBuf, url: &str) -> Self {
        let folder = TempDir::new().unwrap();
        git(folder.path(), &["clone", url, "checkout"]);
        Self { path, checkout: folder.path().join("checkout"), _folder: folder }
    }

    /// Commits the files on top of the latest `branch`, and tries again if someone else pushes first.
    pub fn commit_on(&self, branch: &str, files: &[(String, String)]) {
        for _ in 0..20 {
            git(&self.checkout, &["fetch", "origin", branch]);
            git(&self.checkout, &["reset", "--hard", "FETCH_HEAD"]);
            for (name, content) in files {
                fs::create_dir_all(self.checkout.join(name).parent().unwrap()).unwrap();
                fs::write(self.checkout.join(name), content).unwrap();
            }
            git(&self.checkout, &["add", "--all"]);
            git(&self.checkout, &["commit", "-m", "A colleague's change"]);
            if try_git(&self.checkout, &["push", "origin", &format!("HEAD:{branch}")]).status.success() {
                return;
            }
        }
        panic!("the colleague cannot push");
    }

    pub fn commit(&self, name: &str, content: &str) {
        self.commit_on("main", &[(name.to_owned(), content.to_owned())]);
    }

    pub fn read(&self, name: &str) -> String {
        git(&self.path, &["show", &format!("main:{name}")])
    }

    /// The subjects of fleetup's commits on `main`, oldest first.
    pub fn own_commits(&self) -> Vec<String> {
        git(&self.path, &["log", "--reverse", "--author=fleetup <", "--format=%s", "main"])
            .lines()
            .map(String::from)
            .collect()
    }

    pub fn branches(&self) -> Vec<String> {
        git(&self.path, &["for-each-ref", "--format=%(refname:short)", "refs/heads"])
            .lines()
            .map(String::from)
            .collect()
    }
}
