//! A chart as a `.tgz` archive in memory.

use std::{
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use sha2::{Digest, Sha256};

use super::release::ChartMetadata;
use crate::exec::ProgramFile;

/// Helm's own limit for an unpacked chart.
const MAX_UNPACKED_BYTES: u64 = 100 << 20;

/// A packaged chart.
pub struct Chart {
    pub metadata: ChartMetadata,
    /// The SHA-256 of the archive.
    pub digest: String,
    archive: Arc<[u8]>,
    /// The chart without its templates, if it has a `crds` folder.
    crds_archive: Option<Arc<[u8]>>,
}

/// The path of a file within the chart or the subchart that it belongs to.
fn path_in_chart(path: &Path) -> Vec<&str> {
    let parts: Vec<_> = path.iter().filter_map(|part| part.to_str()).skip(1).collect();
    let mut inner = parts.as_slice();
    while let ["charts", _, rest @ ..] = inner
        && !rest.is_empty()
    {
        inner = rest;
    }
    inner.to_vec()
}

impl Chart {
    /// Blocks.
    pub fn parse(archive: Vec<u8>) -> io::Result<Self> {
        let mut metadata = None;
        let mut has_crds = false;
        let mut without_templates = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        for entry in tar::Archive::new(GzDecoder::new(archive.as_slice()).take(MAX_UNPACKED_BYTES)).entries()? {
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            let inner = path_in_chart(&path);
            if !entry.header().entry_type().is_file() || inner.first() == Some(&"templates") {
                continue;
            }
            let mut content = Vec::new();
            entry.read_to_end(&mut content)?;
            if inner == ["Chart.yaml"] && path.iter().count() == 2 {
                metadata = Some(serde_saphyr::from_slice(&content).map_err(io::Error::other)?);
            }
            // A subchart that is still packed may have CRDs too.
            let is_packed_subchart = matches!(inner.as_slice(), ["charts", name] if name.ends_with(".tgz"));
            has_crds |= inner.first() == Some(&"crds") || is_packed_subchart;
            without_templates.append_data(&mut entry.header().clone(), &path, content.as_slice())?;
        }
        let crds_archive = without_templates.into_inner()?.finish()?;
        Ok(Self {
            metadata: metadata.ok_or_else(|| io::Error::other("the archive has no Chart.yaml"))?,
            digest: hex::encode(Sha256::digest(&archive)),
            archive: archive.into(),
            crds_archive: has_crds.then(|| crds_archive.into()),
        })
    }

    fn as_file(&self, content: &Arc<[u8]>) -> ProgramFile {
        ProgramFile {
            argument: format!("{}-{}.tgz", self.metadata.name, self.metadata.version),
            content: content.clone(),
        }
    }

    pub fn file(&self) -> ProgramFile {
        self.as_file(&self.archive)
    }

    /// A chart that renders only this chart's CRDs. Helm then decides which subcharts are enabled, and no template can
    /// fail for lack of those CRDs. `None` if the chart has no CRDs.
    pub fn crds_file(&self) -> Option<ProgramFile> {
        Some(self.as_file(self.crds_archive.as_ref()?))
    }
}
