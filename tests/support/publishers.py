"""A server on loopback that stands in for Kaggle and the other publishers, and small sets in their layouts."""

import base64
import hashlib
import io
import json
import socket
import threading
from contextlib import contextmanager
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, HTTPServer
from zipfile import ZipFile

import numpy as np
import openpyxl
from PIL import Image

from chestlab.datamodules.downloads.store import catalogue


class Publisher(HTTPServer):
    """Serves `files` by their path, and Kaggle's API for those at /OWNER/SET."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requests = []  # the path of each GET, and the byte at which it asks to start
        self.cut = {}  # for a path, after how many bytes its next answer breaks off
        self.at_cut = lambda: None  # is called while that connection is still open
        self.corrupt = set()  # paths whose content is altered on the way
        self.sends_ranges = True


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("DatasetApiService/GetDataset"):
            self._send(200, b'{"currentVersionNumber": 2}', {"Content-Type": "application/json"})
        else:  # Kaggle sends a download on to its storage
            self._send(302, b"", {"Location": f"/{asked['ownerSlug']}/{asked['datasetSlug']}"})

    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        server.requests.append((self.path, start))
        if self.path not in server.files:
            return self._send(404, b"", {})
        content, start = server.files[self.path], start if server.sends_ranges else 0
        if start and start >= len(content):
            return self._send(416, b"", {})
        headers = {"x-goog-hash": f"md5={base64.b64encode(hashlib.md5(content).digest()).decode()}"}
        if server.sends_ranges:
            headers["Accept-Ranges"] = "bytes"
        if self.path in server.corrupt:
            content = content[:100] + bytes([content[100] ^ 1]) + content[101:]
        return self._send(206 if start else 200, content[start:], headers, server.cut.pop(self.path, None))

    def _send(self, status, body, headers, cut=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:cut])
        if cut:
            self.server.at_cut()

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Publisher() as server:
        server.handle_error = lambda *_: None  # kagglehub hangs up on the first answer when it resumes
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def confine(patch, server, home):
    """Point every known set at `server`, and refuse any other address before it is even looked up."""
    from kagglesdk import kaggle_env

    look_up = socket.getaddrinfo

    def only_the_server(host, port, *others, **options):
        assert (host, port) == server.server_address, f"A test tried to reach {host}:{port}."
        return look_up(host, port, *others, **options)

    patch.setattr(socket, "getaddrinfo", only_the_server)
    patch.setenv("no_proxy", "*")
    for name in ("HOME", "KAGGLE_CONFIG_DIR"):  # so that nobody's login is read
        patch.setenv(name, str(home))
    for name in ("KAGGLE_API_TOKEN", "KAGGLE_USERNAME", "KAGGLE_KEY"):
        patch.delenv(name, raising=False)
    # Its TEST setting has a fixed port, which tests that run side by side cannot share.
    patch.setenv("KAGGLE_API_ENVIRONMENT", "LOCALHOST")
    patch.setitem(kaggle_env._env_to_endpoint, kaggle_env.KaggleEnv.LOCAL, server.url)
    for name, entry in deepcopy(catalogue()).items():
        for holder in (entry["download"], *entry["download"].get("files", {}).values()):
            if "url" in holder:
                holder["url"] = f"{server.url}/{holder['url'].split('/', 3)[3]}"
        patch.setitem(catalogue(), name, entry)


def publish(server, name, files=None):
    """Serve a set as its description expects it, and give the description the sums and sizes of these files.

    Args:
        files: The content of each published file by its name; for Kaggle, that of each file in the archive.

    Returns:
        The server's paths.
    """
    download, files = catalogue()[name]["download"], files or LAYOUTS[name]()
    if "kaggle" in download:
        served = {"/" + "/".join(download["kaggle"].split("/")[:2]): zipped(files)}
    else:
        served = {}
        for file, facts in download["files"].items():
            actual = {"md5": hashlib.md5(files[file]).hexdigest(), "size": len(files[file])}
            facts.update({key: value for key, value in actual.items() if key in facts})
            served[f"{facts.get('url', download['url']).removeprefix(server.url)}/{file}"] = files[file]
    server.files |= served
    return list(served)


def zipped(files):
    with ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def images(names):
    """A different image for each name."""
    files = {}
    for name in names:
        pixels = np.random.default_rng(list(name.encode())).integers(0, 256, (32, 32), np.uint8)
        Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG" if name.endswith("jpeg") else "PNG")
        files[name] = stream.getvalue()
    return files


def _sarscov2_ct():
    return images(name for n in range(1, 7) for name in (f"COVID/Covid ({n}).png", f"non-COVID/Non-Covid ({n}).png"))


def _covid_ct():
    files, splits = {}, ["train", "val", "test"]
    for label in ("COVID", "NonCOVID"):
        inner = images(f"CT_{label}/{label}-{split}%0.png" for split in splits)
        files[f"Images-processed/CT_{label}.zip"] = zipped(inner | {f"__MACOSX/CT_{label}/._x.png": b"\0\5"})
        files |= {f"Data-split/{label}/{s}CT_{label}.txt": f"{label}-{s}%0.png\r\n".encode() for s in splits}
    book = openpyxl.Workbook()
    for row in [["File name", "Patient ID"], *([f"COVID-{split}%0", f"Patient {split}"] for split in splits)]:
        book.active.append(row)
    book.save(stream := io.BytesIO())
    rows = "image name,patient id\n" + "".join(f"NonCOVID-{split}%0.png,N{split}\n" for split in splits)
    return files | {"COVID-CT-MetaInfo.xlsx": stream.getvalue(), "NonCOVID-CT-MetaInfo.csv": rows.encode()}


def _luna16():
    def scan(number):
        name = f"1.3.6.1.4.1.14519.5.2.1.6279.6001.{number}"
        header = (
            f"ObjectType = Image\nNDims = 3\nDimSize = 8 8 4\nElementType = MET_SHORT\nElementDataFile = {name}.raw"
        )
        return {f"subset{number}/{name}.mhd": header, f"subset{number}/{name}.raw": bytes(512)}

    return {f"subset{number}.zip": zipped(scan(number)) for number in range(10)}


def _radiography():
    return images(
        f"COVID-19_Radiography_Dataset/{label}/{kind}/{label}-{number}.png"
        for label in ("COVID", "Normal", "Viral Pneumonia", "Lung_Opacity")
        for kind in ("images", "masks")
        for number in (1, 2)
    )


def _covid_qu_ex():
    whole = images(
        f"{split}/{label}/{kind}/{label}_{split} (1).png"
        for split in ("Train", "Val", "Test")
        for label in ("COVID-19", "Non-COVID", "Normal")
        for kind in ("images", "lung masks")
    )
    some = whole | {name.replace("lung masks", "infection masks"): content for name, content in whole.items()}
    parts = {"Lung Segmentation Data": whole, "Infection Segmentation Data": some}
    return {f"{part}/{part}/{name}": content for part, files in parts.items() for name, content in files.items()}


def _kermany():
    once = images(
        name
        for number, split in enumerate(["train", "train", "val", "test"], 1)
        for name in (f"{split}/NORMAL/IM-{number:04}-0001.jpeg", f"{split}/PNEUMONIA/person{number}_virus_1.jpeg")
    )
    twice = {f"chest_xray/{copy}{name}": content for copy in ("", "chest_xray/") for name, content in once.items()}
    return twice | {"chest_xray/__MACOSX/chest_xray/train/NORMAL/._IM-0001-0001.jpeg": b"\0\5\26\7"}


def _nih():
    names, findings = [f"{n:08}_000.png" for n in range(12)], ["No Finding", "Effusion", "Effusion|Mass", "Mass"]
    rows = "".join(f"{name},{findings[n % 4]},0,{n},50,F,PA\n" for n, name in enumerate(names))
    header = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position\n"
    return images(f"images_{1 + n // 6:03}/images/{name}" for n, name in enumerate(names)) | {
        "Data_Entry_2017.csv": header + rows,
        "BBox_List_2017.csv": f"Image Index,Finding Label,Bbox [x,y,w,h]\n{names[1]},Effusion,1,2,3,4\n",
        "train_val_list.txt": "\n".join(names[:8]),
        "test_list.txt": "\n".join(names[8:]),
    }


def _nlm(archive, top, prefix, masks):
    folders = ["CXR_png", *(f"ManualMask/{side}" for side in masks)]
    names = [f"{prefix}_{number:04}_{number % 2}" for number in range(1, 13)]
    readings = {f"{top}/ClinicalReadings/{name}.txt": "normal" for name in names}
    return {archive: zipped(images(f"{top}/{folder}/{name}.png" for folder in folders for name in names) | readings)}


LAYOUTS = {
    "sarscov2-ct": _sarscov2_ct,
    "covid-ct": _covid_ct,
    "luna16": _luna16,
    "radiography": _radiography,
    "covid-qu-ex": _covid_qu_ex,
    "kermany": _kermany,
    "nih": _nih,
    "montgomery": lambda: _nlm("NLM-MontgomeryCXRSet.zip", "MontgomerySet", "MCUCXR", ["leftMask", "rightMask"]),
    "shenzhen": lambda: _nlm("ChinaSet_AllFiles.zip", "ChinaSet_AllFiles", "CHNCXR", []),
}
