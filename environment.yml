# The workbench and JupyterLab, from conda-forge. Create it from the root of the checkout: see docs/install.md.
name: precompute-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.14
  - pytorch>=2.11
  - transformers>=5.17
  - huggingface_hub>=1.5
  - safetensors>=0.5
  - numpy>=2.1
  - xarray>=2025.6
  - pandas>=2.2
  - dask-core>=2025.5
  - distributed>=2025.5
  - pyarrow>=17
  - h5py>=3.12
  - h5netcdf>=1.6
  - scipy
  - matplotlib-base>=3.9
  - filelock>=3.16
  - psutil>=5.9
  - python-xxhash>=3.4
  - cloudpickle>=3.1
  - tqdm>=4.66
  - lazy-loader>=0.4
  - jupyterlab>=4.3
  - ipywidgets>=8.1
  - anywidget>=0.9
  - fastapi>=0.115
  - uvicorn>=0.30
  - pydantic>=2.9
  - pip
  - pip:
      - scikit-learn>=1.10
      - --editable .
