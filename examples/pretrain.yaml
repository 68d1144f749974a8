# Four public sets of frontal X-rays to pretrain on, each with its own labels. See docs/guides/pretraining.md.
# Paths start at this file, so copy it into the folder that holds the sets:
#
#   chestlab run pretrain --data pretrain.yaml --out runs/pretrain
sets:
  nih: nih/labels.csv          # 14 findings; `nih` alone names the download
  covid-qu-ex: covid-qu-ex     # three classes, with masks of the lungs and of infections
  radiography: radiography     # three or four classes
  cohen:
    path: cohen/metadata.csv
    where: {view: [PA, AP, AP Supine]}
    map: {COVID-19: covid, No Finding: healthy, "*": other}
    skip_bad: true
