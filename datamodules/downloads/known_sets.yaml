# The sets of `chestlab data`. An entry is one of a sets.yaml, with the fields of `KnownSet` added.
# `path` starts at the downloaded folder, and sizes are in bytes.
sets:
  sarscov2-ct:
    about: 2,481 CT slices, COVID-19 or not
    path: .
    credit: Soares, Angelov et al. 2020, doi:10.1101/2020.04.24.20078584
    licence: CC BY-NC-SA 4.0
    download: {kaggle: plameneduardo/sarscov2-ctscan-dataset, size: 240_000_000}

  covid-ct:
    about: 746 CT slices from papers, COVID-19 or not
    path: .
    credit: Zhao, Zhang, He and Xie 2020, arXiv:2003.13865
    licence: the publishers' copyright
    download:
      url: https://raw.githubusercontent.com/UCSD-AI4H/COVID-CT/master
      size: 100_000_000
      files:
        Images-processed/CT_COVID.zip: {md5: 302d5a9df44321a6d4dce24db6fada89}
        Images-processed/CT_NonCOVID.zip: {md5: 7d372187a33ae18d1bb5ec63c7cc65cf}
        COVID-CT-MetaInfo.xlsx: {}
        NonCOVID-CT-MetaInfo.csv: {}
        Data-split/COVID/trainCT_COVID.txt: {}
        Data-split/COVID/valCT_COVID.txt: {}
        Data-split/COVID/testCT_COVID.txt: {}
        Data-split/NonCOVID/trainCT_NonCOVID.txt: {}
        Data-split/NonCOVID/valCT_NonCOVID.txt: {}
        Data-split/NonCOVID/testCT_NonCOVID.txt: {}

  luna16:
    about: 888 CT scans, unlabelled
    path: .
    credit: LUNA16, Setio et al. 2017; its scans are from LIDC-IDRI (CC BY 3.0)
    licence: CC BY 4.0
    download:
      url: https://zenodo.org/records/3723295/files
      size: 66_300_000_000
      files:
        subset0.zip: {md5: 1065b0f42b8c25cf29260fd924a3c3a2}
        subset1.zip: {md5: 2eda28bb123543074f5cd849499b87ff}
        subset2.zip: {md5: 685b484b085bcdb81c525f3b1bf97c51}
        subset3.zip: {md5: 54707e9e8954af29326eed60f38ea321}
        subset4.zip: {md5: 98225ccb1a41fc434631f63f4284796a}
        subset5.zip: {md5: 395ec714c4123cf213fb7b08f05ee9cc}
        subset6.zip: {md5: d162df1444a6f2674ab8273c7f9e1520}
        subset7.zip: {md5: e99b8921990d1414bb5e92130371e8a3, url: &part2 "https://zenodo.org/records/4121926/files"}
        subset8.zip: {md5: 38260ca9a8741888997bcebedfabc3f1, url: *part2}
        subset9.zip: {md5: e55c473bbeebd712eb2224a58998be8e, url: *part2}

  radiography:
    about: 21,165 X-rays in four classes, with lung masks
    path: COVID-19_Radiography_Dataset
    credit: Chowdhury et al. 2020, IEEE Access 8; Rahman et al., arXiv:2012.02238
    licence: the authors' copyright
    download: {kaggle: tawsifurrahman/covid19-radiography-database/versions/5, size: 800_000_000}

  covid-qu-ex:
    about: 33,920 X-rays in three classes, with lung masks
    path: Lung Segmentation Data/Lung Segmentation Data  # the other part repeats some of these images
    credit: Tahir et al. 2021, Qatar University
    licence: CC BY-SA 4.0
    download: {kaggle: anasmohammedtahir/covidqu/versions/7, size: 1_200_000_000}

  kermany:
    about: 5,856 X-rays of children, pneumonia or normal
    path: chest_xray
    credit: Kermany et al. 2018, Cell 172
    licence: CC BY 4.0
    download: {kaggle: paultimothymooney/chest-xray-pneumonia, size: 2_460_000_000}
    discard: [chest_xray/chest_xray, chest_xray/__MACOSX]  # a second copy of every image, and an archiver's litter

  nih:
    about: 112,120 X-rays with 14 findings (ChestX-ray14)
    path: Data_Entry_2017.csv
    credit: NIH Clinical Center; Wang et al. 2017
    licence: unrestricted, with credit
    download: {kaggle: nih-chest-xrays/data, size: 45_000_000_000}

  montgomery:
    about: 138 X-rays, tuberculosis or normal, with lung masks
    path: MontgomerySet
    credit: US National Library of Medicine; Jaeger et al. 2014
    licence: none found
    download:
      url: &nlm https://openi.nlm.nih.gov/imgs/collections
      size: 616_853_875
      files:
        NLM-MontgomeryCXRSet.zip: {size: 616_853_875}

  shenzhen:
    about: 662 X-rays, tuberculosis or normal
    path: ChinaSet_AllFiles
    credit: US National Library of Medicine; Jaeger et al. 2014
    licence: none found
    download:
      url: *nlm
      size: 3_770_205_534
      files:
        ChinaSet_AllFiles.zip: {size: 3_770_205_534}
