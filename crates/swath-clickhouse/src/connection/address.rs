//! Where a server is, and who swath is there.

use percent_encoding::percent_decode_str;
use reqwest::Url;
use swath_core::{Error, Result};

use super::tls::TlsFiles;

/// Has no `Debug`, so that the password cannot be printed by accident.
#[derive(Clone)]
pub struct Address {
    /// Scheme, host and port only: safe to show.
    pub origin: Url,
    pub user: String,
    pub password: String,
    /// The database, and any settings that the URL carried.
    pub parameters: Vec<(String, String)>,
    pub(super) tls: TlsFiles,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let advice = "write `/`, `?`, `#` and `@` in a password as %2F, %3F, %23 and %40";
        let mut url = Url::parse(text)
            .map_err(|error| Error::usage(format!("this is not a URL ({error}); {advice}")))?;
        // An `@` after the host means that a password was cut short and the rest would be shown.
        if url.path().contains('@') || url.fragment().is_some() {
            return Err(Error::usage(format!("this URL is ambiguous; {advice}")));
        }
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut user = decode(url.username());
        let mut password = decode(url.password().unwrap_or_default());
        let (mut parameters, mut tls) = (Vec::new(), TlsFiles::default());
        for (name, value) in url.query_pairs().into_owned() {
            match name.as_str() {
                _ if name.contains('@') => return Err(Error::usage(advice)),
                "user" => user = value,
                "password" => password = value,
                "sslrootcert" => tls.authority = Some(value),
                "sslcert" => tls.certificate = Some(value),
                "sslkey" => tls.key = Some(value),
                _ => parameters.push((name, value)),
            }
        }
        let database = decode(url.path().trim_matches('/'));
        if !database.is_empty() {
            parameters.push(("database".to_owned(), database));
        }
        if user.is_empty() {
            user = "default".to_owned();
        }
        url.set_path("/");
        url.set_query(None);
        url.set_username("")
            .and(url.set_password(None))
            .map_err(|()| Error::usage("this URL has no host"))?;
        Ok(Self { origin: url, user, password, parameters, tls })
    }

    /// The same login on another server.
    pub fn moved_to(&self, host: &str, port: Option<u16>) -> Result<Self> {
        let mut moved = self.clone();
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        let is_set = moved.origin.set_host(Some(&host)).is_ok()
            && moved.origin.set_port(port.or(self.origin.port())).is_ok();
        if is_set { Ok(moved) } else { Err(Error::failed(format!("`{host}` is not a host"))) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_leave_the_url() {
        for url in [
            "https://me:p%40ss@host:8443/my%20db",
            "https://host:8443/my%20db?user=me&password=p@ss",
        ] {
            let address = Address::parse(url).unwrap();
            assert_eq!(address.origin.as_str(), "https://host:8443/");
            assert_eq!((&*address.user, &*address.password), ("me", "p@ss"));
            assert_eq!(address.parameters, [("database".into(), "my db".into())]);
        }
    }

    #[test]
    fn a_password_that_would_be_read_as_a_host_is_refused_unseen() {
        for url in
            ["http://me:12/secret@host/db", "http://me:1#secret@host", "http://me:1?secret@h"]
        {
            assert!(!Address::parse(url).err().unwrap().message.contains("secret"));
        }
    }
}
