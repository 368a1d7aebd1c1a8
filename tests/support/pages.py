"""Every page of a viewer, by following its links."""

import html
import re

import httpx

_LINK = re.compile(r'href="(/(?!static/|signout)[^"#]*)')
_VIEW = re.compile(r"[?&](sort|slice|score|by|outcome|page|name|status|baseline_trial)=")
"""The parameters that only filter or order what another page shows, in more combinations than are worth a visit."""


def every_page(url, key=None, of=lambda path: True):
    """Return the text of each page and download by its path, or of those that `of` takes. All must open."""
    pages, pending = {}, ["/"]
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with httpx.Client(
        base_url=url, headers=headers, trust_env=False, verify=False, follow_redirects=True
    ) as http:
        while pending:
            if (path := pending.pop()) in pages or not of(path):
                continue
            response = http.get(path)
            assert response.is_success, (path, response.text[-2000:])
            pages[path] = html.unescape(response.text)
            pending += [
                link for link in map(html.unescape, _LINK.findall(response.text)) if not _VIEW.search(link)
            ]
    return pages
