# Ill against healthy, on frontal X-rays from four public sets. See docs/guides/sets.md.
# Paths start at this file, so copy it into the folder that holds the four sets:
#
#   chestlab audit sets.yaml
#   chestlab run robust --data sets.yaml --leave-out site --out runs/four-sets
sets:
  cohen:
    path: cohen/metadata.csv
    where: {view: [PA, AP, AP Supine]}   # it also has lateral X-rays and CT
    map: {No Finding: healthy, "*": ill}
    skip_bad: true                       # some rows have no file
  kermany:
    path: kermany
    map: {NORMAL: healthy, PNEUMONIA: ill}
  nih:
    path: nih/labels.csv
    map: {No Finding: healthy, "*": ill} # any of its 14 findings
  tuberculosis:                          # it has two sites of its own, Montgomery and Shenzhen
    path: tuberculosis/manifest.csv
    map: {normal: healthy, tuberculosis: ill}
