// Shrinks photos before they are sent. A phone's photo is many times larger than a model can use,
// and says where it was taken.

const MAX_SIDE_PX = 2048;
const JPEG_QUALITY = 0.88;

/** Turns a JPEG or HEIC into a smaller JPEG with no metadata. Other or unreadable files stay. */
export async function shrinkPhoto(file: File): Promise<File> {
  if (!/^image\/(jpeg|hei[cf])$/.test(file.type)) return file;
  const photo = await createImageBitmap(file).catch(() => undefined);
  if (!photo) return file;

  const longestSide = Math.max(photo.width, photo.height);
  const scale = Math.min(MAX_SIDE_PX / longestSide, 1);
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(photo.width * scale);
  canvas.height = Math.ceil(photo.height * scale);
  canvas.getContext("2d")?.drawImage(photo, 0, 0, canvas.width, canvas.height);

  const jpeg = await new Promise<Blob | null>((resolve) => {
    canvas.toBlob(resolve, "image/jpeg", JPEG_QUALITY);
  });
  if (!jpeg) return file;
  const name = file.name.replace(/\.hei[cf]$/i, ".jpg");
  return new File([jpeg], name, { type: jpeg.type });
}
