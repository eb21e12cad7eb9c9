//! Certificates that a URL names, under the names that libpq gave them.

use reqwest::{Certificate, ClientBuilder, Identity};
use swath_core::{Error, Result};

#[derive(Clone, Default)]
pub struct TlsFiles {
    pub authority: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
}

impl TlsFiles {
    /// With an authority of its own, a URL trusts no other.
    pub fn configure(&self, mut http: ClientBuilder, is_https: bool) -> Result<ClientBuilder> {
        let wrong = |path: &str, error: &dyn std::fmt::Display| {
            Error::usage(format!("cannot read {path}: {error}"))
        };
        let read = |path: &String| std::fs::read(path).map_err(|error| wrong(path, &error));
        if !is_https && (self.authority.is_some() || self.certificate.is_some()) {
            return Err(Error::usage("`sslrootcert` and `sslcert` need an https:// URL"));
        }
        if let Some(path) = &self.authority {
            let certificates =
                Certificate::from_pem_bundle(&read(path)?).map_err(|error| wrong(path, &error))?;
            http = http.tls_certs_only(certificates);
        } else if !is_https {
            // The system's authorities take time to read, and a small container has none.
            http = http.tls_certs_only([]);
        }
        if let Some(path) = &self.certificate {
            let pem = [
                read(path)?,
                b"\n".into(),
                self.key.as_ref().map(read).transpose()?.unwrap_or_default(),
            ]
            .concat();
            let identity = Identity::from_pem(&pem).map_err(|_| {
                wrong(path, &"it and `sslkey` must be a PEM certificate and its key")
            })?;
            http = http.identity(identity);
        }
        Ok(http)
    }
}
