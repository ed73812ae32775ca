# ranks: 1
import os

for percent in range(101):
    os.write(2, b"\r\x1b[K%d%%" % percent)
os.write(1, b"no newline at the end")
