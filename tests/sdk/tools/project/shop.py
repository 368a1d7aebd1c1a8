"""What the tools do, whichever framework they are given to."""

import os
import urllib.request


def post(path):
    urllib.request.urlopen(f"{os.environ['API']}/{path}", b"{}")
    return path


def void_invoice(invoice_id):
    return post("real/void_invoice")
